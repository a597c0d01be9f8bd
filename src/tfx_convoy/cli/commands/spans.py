"""`tfx-convoy accept` and `skip`."""

from typing import Annotated

from typer import Argument

from tfx_convoy import storage

Root = Annotated[str, Argument(metavar="ROOT", help="The pipeline's root.")]
Names = Annotated[list[str], Argument(metavar="SPAN...", help="As in 2026-01-31, or 7.")]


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
