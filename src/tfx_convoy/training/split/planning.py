"""Runs a split check once for a run, and tells the user what it has found."""

from collections.abc import Callable

from tfx_convoy.run import rundir
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.status import WARNING
from tfx_convoy.training.reduce.reducer import Reducer, broadcast_bytes
from tfx_convoy.training.split.check import SplitPlan
from tfx_convoy.training.step.program import Reporter


def stored_plan(
    run: RunDirectory,
    key: str,
    check: Callable[[], SplitPlan],
    workers: Reducer,
    reporter: Reporter,
) -> SplitPlan:
    name, plan = f"{rundir.SPLIT_CHECKS}/{key}.json", None
    if workers.rank == 0 and not (plan := run.read_document(name, SplitPlan, replaceable=True)):
        plan = check()
        run.write(name, plan.to_bytes())
    reporter.enter("waiting")
    text = broadcast_bytes(workers, plan.to_bytes() if plan else b"")
    reporter.enter("building")
    return SplitPlan.from_bytes(text, run.url(name))


def warn_of_unshared_work(plan: SplitPlan, notice: Callable[[str], None]) -> None:
    if plan.couplings:
        outcome = "that part" if plan.training else "all of it"
        notice(
            f"{WARNING}Splitting the batch would change this model: {'; '.join(plan.couplings)}. "
            f"So each replica computes {outcome} on the whole batch, which gives the model of one "
            "worker, but gains no time there. "
            "To share out the work, let such a layer take the other rows from "
            "tfx_convoy.all_gather, or move that part into the loss."
        )
    elif not plan.training:
        notice(
            f"{WARNING}The step calls no layer on the batch's rows, so there is no work to share "
            "out. The model is that of one worker, and comes no sooner."
        )
