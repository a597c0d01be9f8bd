"""`tfx-convoy verify` checks that TF Serving can run a model."""

from typing import Annotated

from typer import Argument, Option

from tfx_convoy import storage
from tfx_convoy.cli.flags.csv import csv_format
from tfx_convoy.cli.flags.groups import first_from
from tfx_convoy.config.data_files import find_data_files
from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.errors import InputError, NotBlessedError
from tfx_convoy.run.training_record import DEFAULT_SIGNATURE
from tfx_convoy.serving.options import SERVING_VERSION, Demands


@first_from(csv_format)
def verify(
    layout: CsvFormat,
    model_dir: Annotated[str, Argument(metavar="MODEL_DIR", help="Any SavedModel's folder.")],
    *,
    examples: Annotated[
        list[str],
        Option(metavar="GLOB", help="Raw tf.Examples, or what predict takes. Repeatable."),
    ],
    label_key: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="A feature that clients lack. Our own exports know theirs."),
    ] = None,
    served: Annotated[
        str | None, Option(metavar="DIR", help="The model now served, or its folder of versions.")
    ] = None,
    signature: str = DEFAULT_SIGNATURE,
    max_latency_ms: Annotated[float | None, Option(help="For 95% of single requests.")] = None,
    max_size_mb: float | None = None,
    allow_xla: Annotated[bool, Option("--allow-xla", help="The server has XLA turned on.")] = False,
    server_version: Annotated[
        str, Option(metavar="VERSION", help="Of TF Serving.")
    ] = SERVING_VERSION,
    timeout: Annotated[float, Option(metavar="SECONDS")] = Demands().timeout_seconds,
) -> None:
    """Check that TF Serving can run a model. Exit status 3 means that it cannot."""
    from tfx_convoy.serving.check import check_model
    from tfx_convoy.serving.registry import Registry

    for folder in filter(None, (model_dir, served)):
        if not storage.Store(folder).exists(""):
            raise InputError(f"{folder} does not exist; check its path")
    if versions := Registry(model_dir).versions():
        raise InputError(
            f"{model_dir} holds versions; name one, such as {model_dir}/{versions[-1]}"
        )
    demands = Demands(
        signature=signature,
        max_latency_ms=max_latency_ms,
        max_size_mb=max_size_mb,
        allow_xla=allow_xla,
        server_version=server_version,
        timeout_seconds=timeout,
    )
    files = [file.url for file in find_data_files("eval", examples)]
    model = storage.absolute(model_dir)
    verdict = check_model(
        model, files, label_keys=label_key or [], served=served, demands=demands, layout=layout
    )
    print(verdict, flush=True)
    if verdict.refusals:
        raise NotBlessedError(f"{model_dir} is not fit for TF Serving")
    print("TF Serving can run this model.")
