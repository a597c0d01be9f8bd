"""The table of rules: for each type of op, the ways in which it may work on a part."""

from tfx_convoy.training.step.partition.rules import arithmetic, lists, movement
from tfx_convoy.training.step.partition.rules.table import RULES, Op, Way

__all__ = ["RULES", "Op", "Way", "arithmetic", "lists", "movement"]
