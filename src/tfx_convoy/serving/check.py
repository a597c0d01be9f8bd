"""Decides whether TF Serving can run a model, by trying it in a fresh process.

In the process that built a model, its Python functions and custom ops would still be there.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from tfx_convoy.data.tables.options import CsvFormat
from tfx_convoy.documents import Document
from tfx_convoy.errors import InputError
from tfx_convoy.run import rundir
from tfx_convoy.serving.options import Demands
from tfx_convoy.serving.registry import Registry
from tfx_convoy.storage import Store
from tfx_convoy.system.linux import describe_exit

VERDICT = "verdict.json"


class CheckOrder(Document):
    model: str
    examples: list[str]
    label_keys: list[str]
    served: str | None
    demands: Demands
    warmup_file: str | None
    layout: CsvFormat = Field(default_factory=CsvFormat)


class CheckResult(Document):
    passed: list[str] = Field(default_factory=list)
    skipped: list[str] = Field(default_factory=list)
    refusals: list[str] = Field(default_factory=list)
    mistake: str | None = None
    """It is what is wrong with the order, and not with the model."""

    def __str__(self) -> str:
        kinds = {"ok": self.passed, "skipped": self.skipped, "REFUSED": self.refusals}
        return "\n".join(f"  {kind:<9}{line}" for kind, lines in kinds.items() for line in lines)


class _Inspector:
    """A process that imports TensorFlow, and then waits for one order."""

    def __init__(self) -> None:
        # Named only, so that a kill while the process waits leaves nothing behind.
        self._result = Path(tempfile.gettempdir(), f"tfx-convoy-{uuid.uuid4()}-{VERDICT}")
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-P", "-m", "tfx_convoy.serving.inspection", str(os.getpid())]
        self._process = subprocess.Popen(
            [*command, str(self._result)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "TF_USE_LEGACY_KERAS": "0"},
        )

    def judge(self, order: CheckOrder) -> CheckResult:
        try:
            self._process.communicate(order.to_bytes(), limit := order.demands.timeout_seconds)
        except subprocess.TimeoutExpired:
            return CheckResult(refusals=[f"it did not load and answer in {limit:g} s"])
        if not self._result.exists():
            self._errors.seek(0)
            last = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            ending = describe_exit(self._process.returncode)
            return CheckResult(refusals=[f"the process that loaded it {ending}: {last}"])
        return CheckResult.from_bytes(self._result.read_bytes(), str(self._result))

    def close(self) -> None:
        with self._process, self._errors:
            self._process.kill()
        self._result.unlink(missing_ok=True)


_warm: list[_Inspector] = []


@contextlib.contextmanager
def warmed_up() -> Iterator[None]:
    """The first check in the block need not wait for its process to import TensorFlow."""
    _warm.append(_Inspector())
    try:
        yield
    finally:
        while _warm:
            _warm.pop().close()


def check_model(
    model: str,
    example_files: list[str],
    *,
    label_keys: list[str],
    served: str | None,
    demands: Demands,
    warmup_file: str | None = None,
    layout: CsvFormat | None = None,
) -> CheckResult:
    """`served` is a model's folder, or one of versions. `warmup_file` is written if all is well."""
    if served and not Store(served).exists(rundir.SAVED_MODEL):
        served = Registry(served).served_folder()
    order = CheckOrder(
        model=model,
        examples=example_files,
        label_keys=label_keys,
        served=served,
        demands=demands,
        warmup_file=warmup_file,
        layout=layout or CsvFormat(),
    )
    with contextlib.closing(_warm.pop() if _warm else _Inspector()) as inspector:
        verdict = inspector.judge(order)
    if verdict.mistake:
        raise InputError(verdict.mistake)
    return verdict
