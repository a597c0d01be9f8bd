"""Programs that the run does not drive, or that go wrong."""

import textwrap

import pytest

from tests.support.runs import Launch, cli
from tfx_convoy.agent.standby import worker_environment
from tfx_convoy.config.module_sources import read_module_file
from tfx_convoy.config.script import Script
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import InputError

START = """
import keras, numpy as np, tensorflow as tf, tfx_convoy
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x = np.ones((4, 2), "float32")
"""


def launch(folder, text, *arguments, **options):
    (folder / "script.py").write_text(START + textwrap.dedent(text))
    return Launch(folder, folder / "script.py", *arguments, **options)


def test_a_hand_written_loop_is_called_that_and_has_no_goodput(tmp_path):
    text = """
        import sys
        tf.config.threading.set_intra_op_parallelism_threads(7)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x))
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        print(__name__, sys.argv[1:], file=sys.stderr)
        sys.exit(0)
    """
    run = launch(tmp_path, text, "--rate", "a b")
    output = run.train()
    assert "__main__ ['--rate', 'a b']" in output
    assert "set_intra_op_parallelism_threads has no effect" in output
    status = run.status()
    assert (status["loop"], status["goodput"]) == ("own", None)
    assert "each of the 2 workers only repeats the same work" in status["warnings"][0]
    assert "goodput" not in output + cli("status", run.dir)


def test_what_only_the_chief_can_do_after_the_last_fit_does_not_fail_the_run(tmp_path):
    text = """
        stop = lambda *_: setattr(model, "stop_training", True)
        chiefs = [keras.callbacks.LambdaCallback(on_epoch_end=stop)] * tfx_convoy.is_chief()
        history = model.fit(x, x[:, 0], epochs=5, callbacks=chiefs, verbose=0)
        assert history.epoch == [0]
        model.train_on_batch(x, x[:, 0])
        if tfx_convoy.is_chief():
            scores = model.evaluate(x, x[:, 0], verbose=0)
        print(scores)
    """
    assert "After the last fit, rank 1 raised NameError" in launch(tmp_path, text).train()


MISTAKES = {
    "call fit on every worker": "tfx_convoy.is_chief() and model.fit(x, x[:, 0])",
    "steps differ between workers": "model.fit(x, x[:, 0], batch_size=1 + tfx_convoy.is_chief())",
    "a constant or a vocabulary that differs between workers": """
        shift = np.random.default_rng().normal()
        model.compile("sgd", lambda y, guess: (y + shift - guess) ** 2)
        model.fit(x, x[:, :1])
    """,
    "script.py exited with status 3": "raise SystemExit(3)",
    "line 6, in <module>": "model.fit(x[:, :1], x[:, 0])",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_ends_the_run_at_once(tmp_path, message):
    run = launch(tmp_path, MISTAKES[message])
    assert message in run.train(expect=2)
    assert run.status()["restarts"] == 0


def test_settings_before_the_imports_reach_the_workers(tmp_path):
    def script_of(text):
        (tmp_path / "script.py").write_text(text)
        return Script.of(read_module_file(tmp_path / "script.py"), [], 0)

    given = script_of("os.environ['TF_USE_LEGACY_KERAS'] = '1'; os.environ.setdefault('A', 'b')")
    assert given.environment["TF_USE_LEGACY_KERAS"] == "1"
    job = JobSpec(run_dir="run", module=read_module_file(tmp_path / "script.py"), script=given)
    assert worker_environment(job).items() >= {"TF_USE_LEGACY_KERAS": "1", "A": "b"}.items()
    with pytest.raises(InputError, match="KERAS_BACKEND is torch"):
        script_of("os.environ['KERAS_BACKEND'] = 'torch'")
