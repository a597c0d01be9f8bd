"""What the model gate has found, as Evaluator stores it beside its blessing."""

from pydantic import ConfigDict, Field

from tfx_convoy.documents import Document, Record
from tfx_convoy.gate.manifest import Exposure
from tfx_convoy.gate.options import Target

VERDICT = "gate.json"
_SLICES_SHOWN = 5


class Finding(Record):
    """The new model's loss against another's, on some rows."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    against: str
    rows: str
    is_slice: bool = False
    count: int
    old: float
    new: float
    low: float
    high: float
    """With `low`, it bounds the 95% interval of `new - old`."""
    is_worse: bool = False

    def cells(self) -> tuple[str, ...]:
        scale = self.old or 1
        change, low, high = (each / scale for each in (self.new - self.old, self.low, self.high))
        return (
            self.against,
            self.rows,
            f"{self.count:,}",
            f"{self.old:.4g}",
            f"{self.new:.4g}",
            f"{change:+.1%} ({low:+.1%} to {high:+.1%})",
            "worse" if self.is_worse else "",
        )


class Verdict(Document):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    loss: str = "loss"
    findings: list[Finding] = Field(default_factory=list)
    refusals: list[str] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    metrics: dict[str, float] = Field(default_factory=dict)
    """TFMA's, on all rows."""
    target: Target | None = None
    exposure: Exposure | None = None
    baseline: int | None = None
    anchor: int | None = None
    """It is the version that the next model must be no worse than, besides this one."""

    def table(self) -> list[tuple[str, ...]]:
        """Return the titles, a line for all rows, and the slices that have lost most."""
        slices = [each for each in self.findings if each.is_slice and each.low > 0]
        slices.sort(key=lambda each: (not each.is_worse, -each.low))
        shown = [each for each in self.findings if not each.is_slice] + slices[:_SLICES_SHOWN]
        titles = "against", "rows", "count", f"its {self.loss}", "new", "change (95% interval)", ""
        return [titles, *(each.cells() for each in shown)] if shown else []

    def lines(self) -> list[str]:
        table = self.table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        rows = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return [*self.refusals, *rows, *self.notes]
