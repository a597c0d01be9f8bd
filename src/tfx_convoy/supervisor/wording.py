"""Puts a status into words, for the progress display and for `tfx-convoy status`."""

from collections.abc import Mapping
from datetime import timedelta

from tfx_convoy.run import diagnosis
from tfx_convoy.run.search import Search, Trial
from tfx_convoy.run.status import WARNING, Restart, Status


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def metrics_line(metrics: Mapping[str, object]) -> str:
    def number(value: object) -> str:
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
    width = max([14, *(len(name) for name, _ in rows)])
    return "\n".join(f"  {name:<{width}} {value}" for name, value in rows)


def values_line(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {_value(value)}" for name, value in values.items())


def _value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _cause(trial: Trial) -> str:
    """A traceback has its cause in the last line."""
    return (trial.error or "").strip().rpartition("\n")[2]


def trial_line(trial: Trial, objective: str) -> str:
    start = f"Trial {trial.number} ({values_line(trial.values)})"
    if trial.error:
        return f"{start} failed: {_cause(trial)}"
    return f"{start}: {objective} {trial.scores[-1].value:.4g} at step {trial.scores[-1].step}"


def search_plan(search: Search) -> str:
    tuning, count = search.tuning, len(search.trials)
    goal = f"the {'lowest' if tuning.sign > 0 else 'highest'} {tuning.objective}"
    text = f"Searching {count} trials for {goal}, {tuning.parallel} at a time."
    if count < tuning.trials:
        text += f" The space has no other values for the {tuning.trials} that were asked for."
    if len(search.lengths) > 1:
        unit, ends = "epoch" if search.job.epochs else "step", map(str, search.lengths[:-1])
        text += f" The best third go on after {unit} {' and '.join(ends)}."
    return text


def trial_table(search: Search) -> list[list[str]]:
    """Return the titles, and a row for each trial, the best first."""
    names = list(dict.fromkeys(name for trial in search.trials for name in trial.values))
    rows = [["trial", "state", "step", search.tuning.objective, *names]]
    for trial in search.ranking():
        score = [str(s.step) for s in trial.scores[-1:]] + [
            f"{s.value:.4g}" for s in trial.scores[-1:]
        ]
        values = [_value(trial.values.get(name, "")) for name in names]
        rows.append([str(trial.number), search.state_of(trial), *(score or ["", ""]), *values])
    return rows


def search_title(search: Search) -> str:
    best = f"; trial {search.best.number} is the best" if search.best else ""
    return f"{search.state}{best}"


def search_summary(search: Search) -> str:
    failures = [f"Trial {t.number} failed: {_cause(t)}" for t in search.trials if t.error]
    return "\n".join([search_title(search), columns(trial_table(search)), *failures])


def columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows)
