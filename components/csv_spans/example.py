"""Reads the newest two of three days of CSV files, as a German spreadsheet saves them.

tfx-convoy run components/csv_spans/example.py
"""

import runpy
from pathlib import Path

from tfx import v1 as tfx

from tfx_convoy.components import CsvFormat, CsvSpans, Spans

TRAINING = runpy.run_path(str(Path(__file__).parents[1] / "trainer/example.py"))


def create_pipeline() -> tfx.dsl.Pipeline:
    folder = TRAINING["ROOT"] / "days"
    if not folder.exists():
        folder.mkdir(parents=True)
        for day in (1, 2, 3):
            rows = "".join(f"{hour};{10 + hour % 7},{day}\n" for hour in range(24))
            (folder / f"2026-03-0{day}.csv").write_text(f"hour;degrees\n{rows}")

    example_gen = CsvSpans(
        folder,
        spans=Spans(pattern="{YYYY}-{MM}-{DD}.csv", newest=2),
        csv_format=CsvFormat(separator=";", decimal=","),
    )
    return TRAINING["pipeline_of"]([example_gen])
