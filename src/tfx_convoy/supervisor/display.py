"""A progress bar on a terminal, and plain lines anywhere else."""

import time
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from tfx_convoy.config.placement import Placement
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.run import rundir
from tfx_convoy.run.status import FINAL_STATES, Status
from tfx_convoy.supervisor import terminal, wording
from tfx_convoy.supervisor.script_output import ScriptOutput

_LINE_SECONDS = 10.0


class Display:
    def __init__(self, job: JobSpec) -> None:
        self._job = job
        self._console = terminal.console()
        self._said: set[str] = set()
        self._restarts_seen: int | None = None
        self._last_line = 0.0
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[figures]}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=5,
        )
        self._output = ScriptOutput(job.run_dir, self._console.file) if job.script else None
        self._has_bar = self._console.is_interactive and not job.script  # A script draws its own.
        self._task = self._bar.add_task("starting", total=job.steps, figures="")

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bar:
            self._bar.stop()
        if self._output:
            self._output.show(is_last=True)

    def show(self, status: Status, *, stopping: bool) -> None:
        news = [self._plan(status.placement)] if status.placement else []
        news += status.notices
        if status.workers and self._restarts_seen is None:
            self._restarts_seen = status.restarts if status.state == "starting" else 0
        if self._restarts_seen is not None:
            numbered = list(enumerate(status.restart_log, 1))[self._restarts_seen :]
            for number, restart in numbered:
                where = f" at step {restart.step}" if status.counts_steps else ""
                news.append(f"Restart {number}{where}: {restart.cause}")
        if stopping:
            news.append("Saving, then stopping. Ctrl-C again stops without saving.")
        for text in news:
            if text not in self._said:
                self._said.add(text)
                if self._output:
                    self._output.end_line()
                self._console.print(text)
        if self._output:
            self._output.show()
        if status.state in FINAL_STATES or self._output:
            return

        packing = any(worker.phase == "packing" for worker in status.workers)
        activity = "reading data" if packing else status.state
        figures = self._figures(status)
        self._bar.update(
            self._task,
            description=activity,
            completed=status.step,
            total=status.total_steps if status.counts_steps else None,
            figures=figures,
        )
        due = activity not in self._said or time.monotonic() - self._last_line > _LINE_SECONDS
        if due and status.placement and not self._console.is_interactive:
            self._said.add(activity)
            self._last_line = time.monotonic()
            evaluation = f"; evaluation {wording.metrics_line(status.metrics)}"
            self._console.print(f"{activity}: {figures}{evaluation if status.metrics else ''}")

    def summarize(self, status: Status, *, show_paths: bool) -> None:
        written = [rundir.LOGS] if self._job.script else [rundir.MODEL, rundir.LOGS]
        folders = written if show_paths else []
        places = [(name, f"{self._job.run_dir}/{name}") for name in folders]
        self._console.print(
            f"Finished at step {status.step}." if status.counts_steps else "Finished."
        )
        self._console.print(wording.aligned(wording.summary_rows(status) + places))

    def _plan(self, placement: Placement) -> str:
        size = self._job.global_batch_size
        if size is None:
            return (
                f"Running {self._job.module.main if self._job.script else 'run_fn'} on {placement}"
            )
        sizes = [len(slots) for slots in placement.slots(size)]
        split = f"global batch {size} = {' + '.join(map(str, sizes))} per replica"
        if placement.shards:
            split = f"global batch {size}, of which a shard has up to {sizes[0]}"
        return f"Training {self._job.goal} on {placement}; {split}"

    def _figures(self, status: Status) -> str:
        if not status.counts_steps:
            return wording.duration(status.elapsed_seconds)
        figures = [f"step {status.step}/{status.total_steps or '?'}"]
        if status.loss is not None:
            figures.append(f"loss {status.loss:.4g}")
        if status.examples_per_second and status.total_steps and status.state == "training":
            examples_left = (status.total_steps - status.step) * (status.global_batch_size or 0)
            figures.append(f"{status.examples_per_second:,.0f} examples/s")
            figures.append(f"{wording.duration(examples_left / status.examples_per_second)} left")
        return ", ".join(figures)
