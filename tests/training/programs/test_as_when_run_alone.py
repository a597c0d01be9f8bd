"""An unchanged script on two workers, against the same script under plain Keras."""

import json
import runpy
import sys

import numpy as np
import pytest

from tests.support.runs import MODELS, Launch, cli

SCRIPT = MODELS / "every_input.py"


@pytest.fixture(scope="module", params=["keras", "tf_keras"])
def launched(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    run = Launch(folder, SCRIPT, request.param, folder, audit_steps="1-12")
    run.train()
    run.library = request.param
    return run


def assert_close(actual, expected, place=""):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), place
        for key in expected:
            assert_close(actual[key], expected[key], f"{place}/{key}")
    else:
        for left, right in zip(actual, expected, strict=True):
            np.testing.assert_allclose(left, right, rtol=1e-4, atol=2e-5, err_msg=place)


def test_every_worker_has_the_results_of_the_script_alone(launched, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", launched.library, str(tmp_path)])
    runpy.run_path(str(SCRIPT))
    alone = json.loads((tmp_path / "0.json").read_text())
    for rank in (0, 1):
        assert_close(json.loads((launched.folder / f"{rank}.json").read_text()), alone)
    assert launched.status()["warnings"] == []
    assert "cannot be repeated" not in launched.output


def test_the_chiefs_output_is_shown_once(launched):
    assert launched.output.count("All fits are done.") == launched.output.count("Epoch 3/3") == 1
    assert "Started server" not in launched.output


def test_the_status_and_the_report_count_over_all_fits(launched):
    status = launched.status()
    history = json.loads((launched.folder / "0.json").read_text())["dataset"]["history"]
    assert (status["state"], status["loop"], status["goodput"]) == ("finished", "fit", 1)
    assert status["step"] >= 3 * 6 + 3 * 5 + 2 * 4 + 2 * 3 + 2 * 2
    assert status["metrics"]["loss"] == pytest.approx(history["val_loss"][-1])
    assert status["examples_per_second"] > 0
    assert all(rank["exchange"] > 0 for rank in status["rank_seconds"])
    cli("report", launched.dir)
    assert "examples a second" in (launched.dir / "report.html").read_text()


def test_the_audit_shows_that_the_workers_shared_each_epoch(launched):
    audit = cli("audit", launched.dir)
    assert "replica 0 got 4 records" in audit
    assert "replica 1 got 3 records" in audit
    assert "fit 1, epoch 2: 36 records audited, 3" in audit
