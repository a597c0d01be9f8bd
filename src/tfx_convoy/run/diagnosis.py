"""Works out where a run's time went, and what to try about it."""

import statistics

from tfx_convoy.run.status import Status

_STRAGGLING = 1.3  # It is a multiple of the others' time for their own work.
_WORTH_A_WORD = 0.1  # It is a share of the steps' time.
_NOISE_SECONDS = 0.5
_SHORT_SECONDS = 2.0
_ADVICE = {
    "input wait": "The input starves the devices. Move work from inputs_fn into Transform, "
    "give each worker more cores, or put the run directory on a faster disk.",
    "compute": "The devices are busy, as they should be. For more speed, add devices or workers.",
    "exchange": "Raise the global batch size or use fewer workers, so that each has more to do "
    "between two exchanges.",
    "saving": "Save less often: raise --checkpoint-every-steps, or leave it out.",
    "evaluation": "Evaluate less often (--eval-every-steps), or on less (--eval-steps).",
    "callbacks": "Do less in the callbacks' hooks, or do it less often.",
    "recovery": "Look at the restarts' causes.",
    "redone steps": "Save more often (--checkpoint-every-steps).",
}
_FOR_PROGRAMS = {
    "input wait": "The input starves the devices. Add workers or give each more cores, and mend "
    "any stage that the run has named as not shared out.",
    "exchange": "Give fit larger batches or use fewer workers, so that each has more to do "
    "between two exchanges.",
    "evaluation": "Give fit a validation_freq or validation_steps, or evaluate on less.",
    "outside fit": "Each worker repeats what the program does outside fit, so more workers gain "
    "nothing there. Prepare the data beforehand, or inside a tf.data pipeline.",
}


def breakdown(status: Status) -> dict[str, float]:
    """Return seconds by activity, largest first.

    The parts of a step are those of the slowest rank. The others' exchange is partly its doing.
    """
    seconds = dict(status.seconds)
    training = seconds.pop("training", 0.0)
    seconds["redone steps"] = min(training, seconds.get("redone steps", 0.0))
    useful = training - seconds["redone steps"]
    slowest = max(status.rank_seconds, key=lambda rank: rank.input + rank.compute, default=None)
    if slowest and slowest.total:
        parts = {"input wait": slowest.input, "compute": slowest.compute}
        for name, part in (parts | {"exchange": slowest.exchange}).items():
            seconds[name] = useful * part / slowest.total
    else:
        seconds["training"] = useful
    return dict(sorted(((k, v) for k, v in seconds.items() if v), key=lambda item: -item[1]))


def bottleneck(status: Status) -> str | None:
    """Start-up and export are left out, since they do not grow with the run."""
    spent, known = breakdown(status), _ADVICE | (_FOR_PROGRAMS if status.loop == "fit" else {})
    lasting = {name: value for name, value in spent.items() if name in known}
    if "compute" not in lasting:
        return None
    if sum(lasting.values()) < _SHORT_SECONDS < sum(spent.values()) / 2:
        return "none. A run this short is mostly start-up and export."
    name = next(iter(lasting))
    advice = known[name]
    waits = [rank.input for rank in status.rank_seconds]
    if name == "input wait" and max(waits) > 2 * min(waits):
        name += f", most of all on rank {waits.index(max(waits))}"
    elif name == "compute" and straggler(status):
        advice = "The straggler sets the pace."
    return f"{name}. {advice}"


def straggler(status: Status) -> str | None:
    """Its peers spend in the exchange what it spends on its own work."""
    ranks = status.rank_seconds
    if len(ranks) < 2 or not all(rank.compute for rank in ranks):
        return None
    own = [rank.compute for rank in ranks]
    slowest = own.index(max(own))
    usual = statistics.median(own[:slowest] + own[slowest + 1 :])
    excess = own[slowest] - usual
    least = max(_NOISE_SECONDS, _WORTH_A_WORD * ranks[slowest].total)
    if own[slowest] <= _STRAGGLING * usual or excess < least:
        return None
    return (
        f"rank {slowest} computes {own[slowest] / usual:.1f} times as long as the others. "
        "Check what else runs on its cores or device."
    )
