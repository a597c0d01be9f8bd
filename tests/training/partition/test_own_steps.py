"""A VAE, a GAN, distillation and retrieval, in real processes."""

import json

import pytest

from tests.support.modules import write_module
from tests.support.parity import Pair
from tests.support.runs import MODELS, Run, assert_close_states, cli
from tfx_convoy.serving.session import SessionModel

SIGNATURES = {
    "vae": ["encoder", "decoder"],
    "gan": ["generator", "critic"],
    "distillation": ["serving_default"],
    "retrieval": ["serving_default"],
}


def train(folder, data, kind, faults=(), **options):
    options |= {"module": MODELS / "own_steps.py", "steps": 30, "checkpoint_every_steps": 10}
    label = "label" if kind == "distillation" else None
    config = json.dumps({"kind": kind})
    run = Run(folder, data, faults, label_key=label, custom_config=config, **options)
    run.train()
    return run


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.soak] * (kind != "gan")) for kind in SIGNATURES]
)
def test_equal_to_one_worker_and_bit_identical_after_a_kill(tmp_path, data, kind):
    one = train(tmp_path / "one", data, kind, workers=1)
    two = train(tmp_path / "two", data, kind)
    assert_close_states(two.last_state(), one.last_state())
    status, expected = two.status(), one.status()
    assert status["warnings"] == []
    for name in ("metrics", "training_metrics"):
        assert expected[name]
        assert status[name] == pytest.approx(expected[name], abs=1e-5)
    with SessionModel(two.dir / "model") as served:
        assert all(served.signature(name).outputs for name in SIGNATURES[kind])

    killed = train(tmp_path / "killed", data, kind, [{"at": "save", "step": 20, "do": "kill"}])
    assert killed.events("restored")[1]["step"] >= 20
    assert killed.model_bits() == two.model_bits()
    for (path, left), (_, right) in zip(killed.last_state(), two.last_state(), strict=True):
        assert left.tobytes() == right.tobytes(), path


def test_retrieval_gives_the_model_of_fit(tmp_path, data):
    changes = (MODELS / "own_steps.py").read_text().replace("import faults", "")
    changes += "model_fn = lambda context: TwoTowers()\ninputs_fn = dict"
    pair = Pair(tmp_path, data, changes, label_key=None)
    assert pair.is_split, pair.notices
    pair.assert_equal()


def test_a_coupling_is_shown_in_the_output_the_status_and_the_report(tmp_path, data):
    changes = """
        centered = keras.layers.Lambda(lambda x: tf.cumsum(x), name="centered")
        model_fn = lambda c: compiled(keras.Sequential([keras.Input((4,)), centered, network()]))
    """
    run = Run(tmp_path, data, module=write_module(tmp_path, changes), steps=5)
    output = run.train()
    (warning,) = run.status()["warnings"]
    cli("report", run.dir)
    for text in (warning, output, cli("status", run.dir), (run.dir / "report.html").read_text()):
        assert "how to split them: Cumsum (" in " ".join(text.split())
