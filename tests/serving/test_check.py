import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as xla_ops
from tensorflow.core.protobuf import saved_model_pb2

from tests.support.data import example, write_records
from tests.support.modules import Stepper, make_job
from tests.support.runs import cli
from tests.support.serving import EXAMPLES, X, push, save_model, warmup_expecting
from tfx_convoy.serving import check, requests
from tfx_convoy.serving.inspection import inspect
from tfx_convoy.serving.options import Demands
from tfx_convoy.serving.registry import WARMUP
from tfx_convoy.storage import Store

LABEL = {"label": tf.io.FixedLenFeature([], tf.int64)}
OPTIONAL_LABEL = {"label": tf.io.FixedLenFeature([], tf.int64, default_value=0)}


@pytest.fixture
def verdict_on(data):
    def run(model, served=None, label_keys=("label",), warmup_file=None, examples=None, **demands):
        order = check.CheckOrder(
            model=str(model),
            examples=[str(examples or data.folder / "eval.gz")],
            label_keys=list(label_keys),
            served=served and str(served),
            demands=Demands(**demands),
            warmup_file=warmup_file and str(warmup_file),
        )
        return inspect(order)

    return run


def assert_refused(verdict, reason):
    assert any(reason in refusal for refusal in verdict.refusals), verdict


def test_a_sound_model_passes_and_gets_warm_up_requests(tmp_path, data, verdict_on):
    (tmp_path / WARMUP).parent.mkdir()
    verdict = verdict_on(
        save_model(tmp_path / "m", scale=2.0).rename(tmp_path / "m [1]"),
        warmup_file=tmp_path / WARMUP,
    )
    assert verdict.refusals == []
    assert "101 examples in finite numbers, singly and in batches, with and without" in str(verdict)
    single, batch = requests.warmups_in(Store(str(tmp_path)))
    (sent,) = single.inputs["examples"]
    assert requests.values_in(sent).keys() == data.eval[0].keys() - {"label"}
    asked = [requests.values_in(example)["x"] for example in batch.inputs["examples"]]
    assert not np.isin(np.float32(asked), np.float32([row["x"] for row in data.eval])).any()
    expected = 2 * np.sum(asked, 1, keepdims=True)
    np.testing.assert_allclose(batch.outputs["outputs"], expected, 1e-4)


def label_as_number(features):
    return tf.cast(features["label"], tf.float32)[:, None]


FAULTS = {
    "is NaN or infinite": {"compute": lambda total, _: tf.sqrt(total + 3)},
    "calls Python (EagerPyFunc)": {"compute": lambda x, _: tf.py_function(abs, [x], tf.float32)},
    "calls Python (PyFunc)": {
        "compute": lambda x, _: tf.cond(
            x[0, 0] > 99, lambda: tf.numpy_function(abs, [x], x.dtype), lambda: x
        )
    },
    "needs XLA (jit_compile=True)": {
        "compute": lambda x, _: tf.function(tf.exp, jit_compile=True)(x)
    },
    "fails on a batch without the label": {"spec": X | LABEL},
    "fails on a batch: ": {"compute": lambda total, _: tf.reshape(total, [1, 1])},
    "fails on one example": {"compute": lambda total, _: total + tf.gather(total, 1)},
    "depend on the label": {
        "spec": X | OPTIONAL_LABEL,
        "compute": lambda total, features: total + label_as_number(features),
    },
    "depend on the rest of the batch": {"compute": lambda total, _: total - tf.reduce_mean(total)},
    "reads /etc/hostname from outside": {
        "compute": lambda total, _: {"a": total, "b": tf.io.read_file("/etc/hostname")}
    },
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_fault_is_refused_with_its_reason(tmp_path, verdict_on, reason):
    verdict = verdict_on(save_model(tmp_path / "m", **FAULTS[reason]), warmup_file=tmp_path / "w")
    assert_refused(verdict, reason)
    assert not (tmp_path / "w").exists()


def test_what_is_no_fault(tmp_path, verdict_on):
    root = tf.Module()
    root.unused = tf.function(lambda x: tf.py_function(abs, [x], tf.float32), [tf.TensorSpec([])])
    noisy = save_model(
        tmp_path / "noisy", lambda x, _: x + tf.random.normal(tf.shape(x)), root=root
    )
    assert verdict_on(noisy).refusals == []
    compiled = save_model(tmp_path / "xla", **FAULTS["needs XLA (jit_compile=True)"])
    assert verdict_on(compiled, allow_xla=True).refusals == []


def test_an_xla_module_is_refused(tmp_path, verdict_on):
    def call_module(total, _):
        options = {"version": 9, "module": b"", "Sout": [[None, 1]], "Tout": [tf.float32]}
        return xla_ops.xla_call_module([total], **options)[0]

    assert_refused(verdict_on(save_model(tmp_path, call_module)), "needs XLA (XlaCallModule)")


def test_the_keras_3_export_that_stock_tfx_pushes_is_refused(tmp_path, verdict_on):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    serve = tf.function(lambda examples: model(tf.io.parse_example(examples, X)["x"]), [EXAMPLES])
    tf.saved_model.save(model, str(tmp_path), {"serving_default": serve})
    assert tf.saved_model.load(str(tmp_path)).signatures  # as Evaluator loads it
    assert_refused(verdict_on(tmp_path), "Could not find variable")


def test_a_model_that_takes_tensors_gets_features_by_name(tmp_path, verdict_on):
    for name, verdict in (("x", "101 examples in finite"), ("y", "the input y has the shape")):
        model = keras.Sequential([keras.Input((2, 2), name=name), keras.layers.Dense(1)])
        model.export(tmp_path / name, verbose=False)
        assert verdict in str(verdict_on(tmp_path / name))


@pytest.mark.parametrize(
    ("file", "content", "reason"),
    [
        ("saved_model.pb", None, "holds no saved_model.pb"),
        ("saved_model.pb", b"not a graph", "is damaged"),
        ("variables/variables.data-00000-of-00001", b"", "TF Serving's loader cannot load it"),
        (WARMUP, b"not records", "its warm-up file would make TF Serving's load fail"),
    ],
)
def test_damaged_files(tmp_path, verdict_on, file, content, reason):
    path = save_model(tmp_path) / file
    path.parent.mkdir(exist_ok=True)
    path.unlink() if content is None else path.write_bytes(content)
    assert_refused(verdict_on(tmp_path), reason)


def test_limits(tmp_path, verdict_on):
    model = save_model(tmp_path)
    assert verdict_on(model, max_size_mb=1, max_latency_ms=60_000).refusals == []
    assert_refused(verdict_on(model, max_size_mb=0.001), "MB, over the limit of 0.001")
    assert_refused(verdict_on(model, max_latency_ms=1e-6), "ms, over the limit of 1e-06")
    assert_refused(verdict_on(model, signature="other"), "no signature other, only named, serving")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"compute": lambda total, _: {"score": total}}, "has lost its output outputs"),
        (
            {"compute": lambda total, _: total[:, 0]},
            "outputs as float32 (None,), not float32 (None, 1)",
        ),
        ({"compute": lambda total, _: {"outputs": total, "more": total}}, "several outputs now"),
        ({"spec": X | {"weight": tf.io.FixedLenFeature([], tf.float32)}}, "weight"),
    ],
)
def test_a_change_that_breaks_clients(tmp_path, verdict_on, change, reason):
    served = (
        tmp_path
        / "base"
        / str(
            push(
                save_model(tmp_path / "old"),
                tmp_path / "base",
                extras=warmup_expecting(tmp_path, 4),
            )
        )
    )
    assert verdict_on(save_model(tmp_path / "retrained", scale=3.0), served).refusals == []
    changed = save_model(tmp_path / "changed", **change)
    assert_refused(verdict_on(changed, served), "it breaks clients of")
    assert_refused(verdict_on(changed, served), reason)
    assert verdict_on(changed, served, allow_breaking_change=True).refusals == []


def export_of_ours(folder, data, steps):
    changes = f"""
        SPEC["city"] = tf.io.FixedLenFeature([], tf.string)
        LOOKUP = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer("{folder}/cities", tf.string, -2, tf.int64, -1), 9
        )
        inputs_fn = lambda f: f["x"] + tf.cast(LOOKUP[f["city"]], tf.float32)[:, None]
    """
    folder.mkdir()
    (folder / "cities").write_text("oslo\nlima\n")
    stepper = Stepper(make_job(folder, data, changes), [example(**r) for r in data.train[:8]], [])
    stepper.run(0, steps)
    stepper.export()
    return folder / "run/model"


def test_our_own_export_is_held_to_what_training_recorded(tmp_path, data, verdict_on):
    model, later = (export_of_ours(tmp_path / str(steps), data, steps) for steps in (1, 50))
    verdict = verdict_on(model, label_keys=[])
    assert verdict.refusals == []
    assert "with and without the label" in str(verdict)
    assert "it answers as it did in training" in verdict.passed
    assert "serving_features gives the same answer" in verdict.passed

    shutil.copytree(later / "variables", model / "variables", dirs_exist_ok=True)
    assert_refused(verdict_on(model), "differ from those recorded in training")
    (later / "assets/cities").write_text("lima\noslo\n")
    assert_refused(verdict_on(later), "its asset cities has changed")
    (later / "assets/cities").unlink()
    assert_refused(verdict_on(later), "its asset cities is missing")


def test_mistakes_are_not_blamed_on_the_model(tmp_path, verdict_on):
    model = save_model(tmp_path / "m")
    assert "label Label is not in the examples" in verdict_on(model, label_keys=["Label"]).mistake
    assert "no examples" in verdict_on(model, examples=write_records(tmp_path / "none", [])).mistake
    assert "no label key is given" in str(verdict_on(model, label_keys=[]))


def test_verify_loads_in_a_fresh_process(tmp_path, data):
    good, arguments = save_model(tmp_path / "good"), ["--examples", data.folder / "eval.gz"]
    push(save_model(tmp_path / "other", lambda total, _: {"score": total}), tmp_path / "base")
    assert cli("verify", good, *arguments).endswith("TF Serving can run this model.\n")
    output = cli("verify", good, *arguments, "--served", tmp_path / "base", expect=3)
    assert "REFUSED  it breaks clients of" in output
    assert not {"Traceback", "WARNING"} & set(output.replace(":", " ").split())
    assert "holds versions; name one" in cli("verify", tmp_path / "base", *arguments, expect=2)
    assert "does not exist" in cli("verify", tmp_path / "absent", *arguments, expect=2)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("kill -SEGV $$", "was killed by SIGSEGV"),
        ("exec sleep 60", "did not load and answer in 1 s"),
    ],
)
def test_a_loader_that_crashes_or_hangs_is_a_refusal(tmp_path, monkeypatch, script, reason):
    (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(check.sys, "executable", str(tmp_path / "python"))
    options = {"label_keys": [], "served": None, "demands": Demands(timeout_seconds=1)}
    assert_refused(check.check_model("model", [], **options), reason)


def test_a_model_that_only_pythons_loader_takes_is_refused(tmp_path, verdict_on):
    file = save_model(tmp_path / "m") / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    function = saved.meta_graphs[0].graph_def.library.function.add(signature={"name": "again"})
    function.node_def.add(name="call", op="again")
    file.write_bytes(saved.SerializeToString())
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        tf.compat.v1.saved_model.load(session, ["serve"], str(file.parent))
    assert_refused(verdict_on(file.parent), "TF Serving's loader cannot load it")


def test_an_op_that_is_newer_than_the_server_is_refused(tmp_path, verdict_on):
    def with_a_picture(total, _):
        def decoded():
            return total + tf.cast(tf.size(tf.raw_ops.DecodeWebP(contents="")), tf.float32)

        return tf.cond(total[0, 0] > 99, decoded, lambda: total)

    model = save_model(tmp_path / "m", with_a_picture)
    assert verdict_on(model).refusals == []
    assert_refused(
        verdict_on(model, server_version="2.19.1"), "DecodeWebP, which came with TensorFlow 2.20"
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [("rows.csv", 'label;x\n1;"[1, 2, 3, 4]"\n'), ("rows.jsonl", '{"x": [1.5, 2, 3, 4]}')],
)
def test_the_rows_may_be_any_that_predict_takes(tmp_path, verdict_on, name, text):
    (tmp_path / name).write_text(text.replace("[1,", "[1.5,"))
    verdict = verdict_on(save_model(tmp_path / "m"), examples=tmp_path / name)
    assert (verdict.mistake, verdict.refusals) == (None, [])
    assert "it answers 1 examples" in str(verdict)
