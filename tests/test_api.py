import subprocess
import sys

import pytest

import tfx_convoy
from tests.support.runs import STEPS, Run
from tfx_convoy.errors import InputError


def test_train_makes_the_commands_model_and_returns_the_status(data, tmp_path, undisturbed):
    run = Run(tmp_path, data)
    status = tfx_convoy.train(**run.options)
    assert (status.state, status.step) == ("finished", STEPS)
    assert status.metrics == undisturbed.status()["metrics"]
    assert run.model_bits() == undisturbed.model_bits()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"worker": 2}, "no option worker; it has .*workers"), ({"workers": 0}, "workers")],
)
def test_a_wrong_option_is_named(data, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        tfx_convoy.train(**Run(tmp_path, data).options | change)


def test_the_package_alone_is_light_and_its_caller_is_the_chief():
    code = "import sys, tfx_convoy; assert tfx_convoy.is_chief() and 'pydantic' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
