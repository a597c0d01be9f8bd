"""The parts into which a table's rows are split."""

from typing import Literal, NamedTuple

Part = Literal["train", "eval", "test"]
"""Rows of the part `test` are trained on too, unless no later rows can serve for the test."""
PARTS: tuple[Part, ...] = ("train", "eval", "test")

EVAL_ONE_IN = 3
TEST_ONE_IN = 6


class Splitter(NamedTuple):
    eval_one_in: int
    key: str | None
    """Rows with one value in this column stay together."""
