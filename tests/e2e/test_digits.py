import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.pipelines import artifacts
from tests.support.runs import CHECKOUT, Run, cli

DIGITS = CHECKOUT / "pipelines/digits"


@pytest.mark.soak
def test_the_cnn_is_blessed_and_its_augmentation_resumes_exactly(tmp_path):
    output = cli("run", DIGITS / "pipeline.py", cwd=tmp_path)
    assert float(re.search(r"Evaluator +sparse_categorical_accuracy ([\d.]+)", output)[1]) > 0.95

    root = tmp_path / "runs/digits"
    transformed = Path(artifacts(root, "Examples")[-1].uri)
    options = {"module": DIGITS / "model.py", "train": transformed / "Split-train", "eval": None}
    options |= {"transform_graph": artifacts(root, "TransformGraph")[0].uri, "label_key": "digit"}
    options |= {"steps": None, "epochs": 30, "global_batch_size": 64, "warmup_steps": 20}
    run = Run(tmp_path, SimpleNamespace(folder=tmp_path), **options)
    with run.start() as process:
        status = run.wait_for_status(lambda status: status.saved and status.step > 30)
        os.kill(status.workers[1].pid, signal.SIGKILL)
        assert process.wait() == 0
    (restart,) = run.status()["restart_log"]
    assert 0 < restart["resumed_step"] < status.total_steps
    (pushed,) = root.glob("serving/*/variables/variables.data-*")
    assert run.model_bits() == pushed.read_bytes()
