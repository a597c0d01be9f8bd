import os
import signal
import subprocess
import sys

import pytest

TASK = """
import os, sys, time
from tfx_convoy.pipelines.remote import retries
retries._LONGEST_PAUSE_SECONDS = 0
retries.fork_for_each_try(os.environ.get('MARK'))
print("try", flush=True)
exec(sys.argv[1])
"""


def start(ending, used="0"):
    # The package above would import TFX.
    light = "import sys, tfx_convoy, types; m = types.ModuleType('p'); "
    light += "m.__path__ = [tfx_convoy.__path__[0] + '/pipelines']; "
    light += "sys.modules['tfx_convoy.pipelines'] = m"
    environment = os.environ | {"TFX_CONVOY_RETRIES": "2", "KFP_RETRY_INDEX": used}
    command = [sys.executable, "-c", light + TASK, ending]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("ending", "used", "tries", "status"),
    [
        ("pass", "0", 1, 0),
        ("sys.exit(1)", "0", 3, 1),
        ("os.kill(os.getpid(), 9)", "1", 2, 128 + 9),
        ("sys.exit(2)", "0", 1, 2),  # the user's mistake
        ("sys.exit(1)", "", 1, 1),  # an older Kubeflow, which retries by itself
    ],
)
def test_a_task_is_tried_again_in_its_container(ending, used, tries, status):
    with start(ending, used) as task:
        assert (task.stdout.read().count("try\n"), task.wait()) == (tries, status)


def test_a_backend_that_retries_as_well_adds_no_try(tmp_path, monkeypatch):
    """That is Kubeflow 2.16.1, which starts three Pods. Then a person retries the run."""
    monkeypatch.setenv("MARK", str(tmp_path / "model.gave-up"))
    for used, tries in (("0", 3), ("1", 0), ("2", 0), ("0", 3)):
        with start("sys.exit(1)", used) as task:
            assert task.stdout.read().count("try\n") == tries
            assert task.wait()


def test_a_pod_that_is_told_to_stop_tries_no_more():
    with start("time.sleep(1); os.kill(os.getppid(), 15); time.sleep(60)") as task:
        assert (task.stdout.read(), task.wait()) == ("try\n", 128 + signal.SIGTERM)
