"""`tfx-convoy status` shows where a run, a search or a pipeline stands."""

import json
from typing import Annotated

from typer import Option

from tfx_convoy.cli.flags.groups import RunDir
from tfx_convoy.errors import InputError
from tfx_convoy.nights.overview import pipeline_in
from tfx_convoy.run import diagnosis
from tfx_convoy.run.rundir import RunDirectory
from tfx_convoy.run.search import read_search
from tfx_convoy.run.status import FINAL_STATES, public_fields, read_status
from tfx_convoy.supervisor import wording


def status(
    run_dir: RunDir,
    *,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for programs.")] = False,
    prometheus: Annotated[
        bool, Option("--prometheus", help="For a pipeline's root: print metrics for Prometheus.")
    ] = False,
) -> None:
    """Show where a run or a search stands, or what became of each run of a pipeline."""
    run = RunDirectory(run_dir)
    if as_json and prometheus:
        raise InputError("give either --json or --prometheus, not both")
    if overview := pipeline_in(run):
        text = json.dumps(overview.public_fields(), indent=2) if as_json else overview.summary()
        print(overview.exposition() if prometheus else text)
        return
    if prometheus:
        raise InputError(
            f"--prometheus is for a pipeline's root, and no pipeline has run in {run_dir}"
        )
    if search := read_search(run):
        fields = search.public_fields()
        print(json.dumps(fields, indent=2) if as_json else wording.search_summary(search))
        return
    current = read_status(run)
    if as_json:
        findings = {
            "seconds": diagnosis.breakdown(current),
            "bottleneck": diagnosis.bottleneck(current),
            "straggler": diagnosis.straggler(current),
        }
        print(json.dumps(public_fields(current, run) | findings, indent=2))
        return
    rows = wording.summary_rows(current)
    rows.append(("checkpoints", ", ".join(f"step {c.step}" for c in current.saved) or "none"))
    if current.state not in FINAL_STATES:
        rows += [
            (f"rank {w.rank}", f"{w.phase}, process {w.pid} on {w.host}") for w in current.workers
        ]
    if current.failure:
        rows.append(("cause", current.failure.message))
    has_steps = not current.workers or current.workers[0].batch_size  # An own loop reports none.
    steps = f" at step {current.step} of {current.total_steps or '?'}" if has_steps else ""
    print(f"{current.state}{steps}")
    print(wording.aligned(rows))
