"""A status in words, for the progress display and for `tfx-convoy status`."""

from datetime import timedelta

from tfx_convoy.run import diagnosis
from tfx_convoy.run.rundir import Metrics
from tfx_convoy.run.status import WARNING, Restart, Status


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def metrics_line(metrics: Metrics) -> str:
    def number(value: float | list[float | None] | None) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(number, value))}]"
        return "nan" if value is None else f"{value:.4g}"

    return ", ".join(f"{name} {number(value)}" for name, value in metrics.items())


def restart_line(restart: Restart) -> str:
    text = f"at step {restart.step}: {restart.cause}" if restart.step else restart.cause
    if restart.resumed_step is not None:
        text += f"; resumed from step {restart.resumed_step}, {restart.lost_steps} steps lost"
    return text


def summary_rows(status: Status) -> list[tuple[str, str]]:
    rows = [("WARNING", warning.removeprefix(WARNING)) for warning in status.warnings]
    if status.loss is not None:
        rows.append(("training loss", f"{status.loss:.4g}"))
    if status.training_metrics:
        rows.append(("training", metrics_line(status.training_metrics)))
    if status.metrics:
        rows.append(("evaluation", metrics_line(status.metrics)))
    if status.examples_per_second:
        rows.append(("speed", f"{status.examples_per_second:,.0f} examples/s"))
    if status.loop == "own":
        rows.append(("training", "the program's own loop, whose steps the run does not see"))
    goodput = "" if status.goodput is None else f", goodput {status.goodput:.0%}"
    rows.append(("time", f"{duration(status.elapsed_seconds)}{goodput}"))
    spent = diagnosis.breakdown(status)
    shares = ((name, seconds / sum(spent.values())) for name, seconds in spent.items())
    findings = {
        "time spent": ", ".join(f"{name} {share:.0%}" for name, share in shares if share >= 0.005),
        "bottleneck": diagnosis.bottleneck(status),
        "straggler": diagnosis.straggler(status),
    }
    rows += [(name, text) for name, text in findings.items() if text]
    rows.append(("restarts", str(status.restarts)))
    return rows + [("", restart_line(restart)) for restart in status.restart_log]


def aligned(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"  {name:<15}{value}" for name, value in rows)
