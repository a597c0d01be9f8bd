"""`tfx-convoy run` and `compile` take a pipeline, and `accept` and `skip` steer its runs."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Annotated, Any

from typer import Argument, Option

from tfx_convoy import storage
from tfx_convoy.cli.flags.assignments import Parameters, mapping
from tfx_convoy.config.deployment import Deployment, Target, being_compiled
from tfx_convoy.errors import InputError, StoppedError, require_extra
from tfx_convoy.system import imports

PipelineFile = Annotated[
    Path, Argument(metavar="PIPELINE_FILE", help="A Python file with create_pipeline().")
]
Root = Annotated[str, Argument(metavar="ROOT", help="The pipeline's root.")]
Names = Annotated[list[str], Argument(metavar="SPAN...", help="As in 2026-01-31, or 7.")]


@contextlib.contextmanager
def _loaded(
    command: str, file: Path, parameters: dict[str, str]
) -> Iterator[tuple[Any, IO[bytes], Callable[[IO[Any]], None]]]:
    """Yield the pipeline, what libraries have printed so far, and a way to send that elsewhere."""
    from tfx_convoy.supervisor import terminal

    require_extra("tfx", "tfx", purpose=f"tfx-convoy {command}")
    if not file.is_file():
        raise InputError(f"the pipeline file {file} does not exist; check its path")
    # TensorFlow starts talking as it is imported, before the log's place is known.
    with tempfile.TemporaryFile() as early_log, terminal.noise_diverted() as divert_to:
        divert_to(early_log)
        terminal.console().print(f"Loading TFX and {file}")
        with imports.uncollected():
            from tfx_convoy.pipelines import runner

        yield runner.load_pipeline(file, parameters), early_log, divert_to


def run(pipeline_file: PipelineFile, *, param: Parameters = None) -> None:
    """Run a TFX pipeline on this machine. The same command again resumes."""
    try:
        with _loaded("run", pipeline_file, mapping("--param", param)) as (
            pipeline,
            early,
            divert_to,
        ):
            from tfx_convoy.pipelines import runner

            log_path = runner.log_path(pipeline)
            with storage.reporting("write", str(log_path)):
                log_path.parent.mkdir(parents=True, exist_ok=True)
                early.seek(0)
                log_path.write_bytes(early.read())
            with log_path.open("ab") as log:
                divert_to(log)
                runner.run_locally(pipeline, pipeline_file, log_path)
    except KeyboardInterrupt:
        raise StoppedError("stopped. Run the same command again to resume.") from None


def compile_(
    pipeline_file: PipelineFile,
    *,
    target: Annotated[Target, Option(case_sensitive=False, help="The orchestrator.")],
    image: Annotated[str, Option(help="With tfx-convoy[tfx], and the extra for your store.")],
    root: Annotated[str, Option(metavar="URI", help="For artifacts, checkpoints and models.")],
    output: Annotated[Path, Option(metavar="FILE", help="The YAML file to write.")],
    param: Parameters = None,
    retries: Annotated[int, Option(help="For each task that does not set its own.")] = 2,
    resources: Annotated[
        list[str] | None,
        Option(metavar="COMPONENT.KEY=VALUE", help="For a task, as in Trainer.cpus=8."),
    ] = None,
    env: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="For every task.")] = None,
    secret: Annotated[
        list[str] | None, Option(metavar="NAME=SECRET:KEY", help="Kubeflow: a Secret's key.")
    ] = None,
    volume: Annotated[
        list[str] | None, Option(metavar="CLAIM=PATH", help="Kubeflow: mount a volume claim.")
    ] = None,
    fail_on_refusal: Annotated[
        bool, Option("--fail-on-refusal", help="Let a refused model fail the run.")
    ] = False,
) -> None:
    """Compile a pipeline for Kubeflow Pipelines or Vertex AI Pipelines."""
    from tfx_convoy.supervisor import terminal

    if output.suffix not in (".yaml", ".yml"):
        raise InputError(f"Kubeflow's tools go by the ending, and would refuse {output}; use .yaml")
    by_component: dict[str, dict[str, str]] = {}
    for name, value in mapping("--resources", resources).items():
        component, _, key = name.rpartition(".")
        if not component:
            raise InputError(f"--resources {name} names no component; write it as Trainer.{name}")
        by_component.setdefault(component, {})[key.replace("-", "_")] = value
    deployment = Deployment(
        target=target,
        image=image,
        root=root,
        retries=retries,
        env=mapping("--env", env),
        secrets={
            name: dict(zip(("secret", "key"), text.split(":", 1), strict=False))
            for name, text in mapping("--secret", secret).items()
        },
        volume_claims=mapping("--volume", volume),
        resources=by_component,
        fails_on_refusal=fail_on_refusal,
    )
    token = being_compiled.set(deployment)
    try:
        with _loaded("compile", pipeline_file, mapping("--param", param)) as (pipeline, _, _):
            from tfx_convoy.pipelines.remote.compiler import compile_pipeline

            text = compile_pipeline(pipeline, deployment)
            storage.Store(str(output)).write("", text.encode())
            terminal.console().print(f"Wrote {output}. Run it with tfx-convoy submit or schedule.")
    finally:
        being_compiled.reset(token)


def accept(root: Root, spans: Names) -> None:
    """Let the next run use spans that are held, skipped or set aside."""
    from tfx_convoy.gate.history import SpanHistory

    SpanHistory(storage.absolute(root)).decide("accept", spans)
    print(f"Accepted: {', '.join(spans)}. Run the pipeline again.")


def skip(root: Root, spans: Names) -> None:
    """Leave spans out of all later runs."""
    from tfx_convoy.gate.history import SpanHistory

    SpanHistory(storage.absolute(root)).decide("skip", spans)
    print(f"Skipped: {', '.join(spans)}. Run the pipeline again.")
