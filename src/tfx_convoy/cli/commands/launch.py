"""`tfx-convoy launch` runs an unchanged script on several workers."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.cli.flags.launcher import Submission, submission_flags
from tfx_convoy.cli.flags.options import run_options
from tfx_convoy.config.jobs import Given, common_fields
from tfx_convoy.config.module_sources import read_module_file
from tfx_convoy.config.options import Distribution
from tfx_convoy.config.script import Script
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.system import tpu


@first_from(submission_flags)
@first_from(run_options(with_recipe=False))
def launch(
    given: Given,
    submission: Submission,
    script: Annotated[Path, Argument(metavar="SCRIPT", help="A Python file that calls fit.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- ARGS]", help="The script's own.")
    ] = None,
    *,
    run_dir: Annotated[str, Option(metavar="DIR", help="A folder, s3:// or gs:// URL.")],
    seed: Annotated[int, Option(help="For whatever the script does not seed itself.")] = 0,
) -> None:
    """Run an unchanged Keras script on several workers. The same command again resumes."""
    sources = read_module_file(script, "script")
    fields = common_fields(run_dir, given, submission.cluster)
    program, distribution = Script.of(sources, arguments or [], seed), fields["distribution"]
    if program.is_on_jax and distribution.strategy == "auto":
        strategy = "tpu" if not submission.cluster and tpu.is_usable() else "keras-distribution"
        fields["distribution"] = Distribution(**dict(distribution) | {"strategy": strategy})
    submission.submit(JobSpec(module=sources, script=program, **fields))
