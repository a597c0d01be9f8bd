"""Decides whether TF Serving can run a model, by trying it in a fresh process.

In the process that built a model, its Python functions and custom ops would still be there.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pydantic import Field

from tfx_convoy.documents import Document
from tfx_convoy.errors import InputError
from tfx_convoy.run import rundir
from tfx_convoy.serving.options import Demands
from tfx_convoy.serving.registry import Registry
from tfx_convoy.storage import Store
from tfx_convoy.system.linux import describe_exit

VERDICT = "verdict.json"


class Order(Document):
    model: str
    examples: list[str]
    label_keys: list[str]
    served: str | None
    demands: Demands
    warmup_file: str | None


class Verdict(Document):
    passed: list[str] = Field(default_factory=list)
    skipped: list[str] = Field(default_factory=list)
    refusals: list[str] = Field(default_factory=list)
    mistake: str | None = None
    """What is wrong with the order, and not with the model."""

    def __str__(self) -> str:
        kinds = {"ok": self.passed, "skipped": self.skipped, "REFUSED": self.refusals}
        return "\n".join(f"  {kind:<9}{line}" for kind, lines in kinds.items() for line in lines)


def check_model(
    model: str,
    example_files: list[str],
    *,
    label_keys: list[str],
    served: str | None,
    demands: Demands,
    warmup_file: str | None = None,
) -> Verdict:
    """`served` is a model's folder, or one of versions. `warmup_file` is written if all is well."""
    if served and not Store(served).exists(rundir.SAVED_MODEL):
        served = Registry(served).served_folder()
    order = Order(
        model=model,
        examples=example_files,
        label_keys=label_keys,
        served=served,
        demands=demands,
        warmup_file=warmup_file,
    )
    with tempfile.TemporaryDirectory(prefix="tfx-convoy-") as folder:
        result = Path(folder, VERDICT)
        command = [sys.executable, "-P", "-m", "tfx_convoy.serving.inspection", str(os.getpid())]
        try:
            process = subprocess.run(
                [*command, str(result)],
                input=order.to_bytes(),
                capture_output=True,
                timeout=demands.timeout_seconds,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "TF_USE_LEGACY_KERAS": "0"},
            )
        except subprocess.TimeoutExpired:
            return Verdict(
                refusals=[f"it did not load and answer in {demands.timeout_seconds:g} s"]
            )
        if not result.exists():
            last = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            ending = describe_exit(process.returncode)
            return Verdict(refusals=[f"the process that loaded it {ending}: {last}"])
        verdict = Verdict.from_bytes(result.read_bytes(), str(result))
    if verdict.mistake:
        raise InputError(verdict.mistake)
    return verdict
