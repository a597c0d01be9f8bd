import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.config.reference import table
from tests.support.modules import make_job
from tests.support.runs import CHECKOUT, Run
from tfx_convoy.config.options import Checkpoints, Distribution, Recovery, split_evenly
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.errors import InputError
from tfx_convoy.run.identity import run_key


@given(st.integers(0, 500), st.integers(1, 20))
def test_a_split_is_whole_and_even(total, parts):
    pieces = split_evenly(total, parts)
    assert [item for piece in pieces for item in piece] == list(range(total))
    assert max(map(len, pieces)) - min(map(len, pieces)) <= 1


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (Distribution, {"workers": 0}, "workers is 0: it should be greater than or equal to 1"),
        (Distribution, {"workers": 257}, "less than or equal to 256"),
        (Distribution, {"workers": True}, "valid integer"),
        (Distribution, {"wokers": 2}, "no setting wokers; it has workers, devices"),
        (Distribution, {"workers": 2, "strategy": "single"}, "strategy single runs one worker"),
        (Checkpoints, {"every_steps": -5}, "every_steps is -5"),
        (Recovery, {"hang_timeout_seconds": float("nan")}, "finite number"),
    ],
)
def test_a_wrong_setting_is_named(kind, values, message):
    with pytest.raises(InputError, match=message):
        kind(**values)


def test_a_job_survives_its_json(tmp_path, data):
    job = make_job(tmp_path, data, custom_config={"text": "ä'\"\n", "list": [1, 2.5, None]})
    assert JobSpec.from_bytes(job.to_bytes(), "job") == job


def test_the_run_key_follows_data_code_and_settings_but_not_workers(tmp_path, data):
    job = make_job(tmp_path, data)
    others = [
        make_job(tmp_path, data, "UNITS = 2"),
        make_job(tmp_path, data, seed=1),
        make_job(tmp_path, data, train=data.folder / "train-1"),
        job.model_copy(update={"steps": 11}),
    ]
    assert len({run_key(each) for each in [job, *others]}) == 5
    assert run_key(job.model_copy(update={"distribution": Distribution(workers=3)})) == run_key(job)


def test_the_reference_page_lists_the_options_as_they_are_declared():
    assert table() in (CHECKOUT / "docs/options.md").read_text(), "python -m tests.config.reference"


NEW_OPTION = """
import inspect, sys
from tfx_convoy.config import options
source = inspect.getsource(options).replace(
    "    # Part of the recipe", "    label_noise: float = Field(0.0, description='New.')\\n    #"
)
exec(source, vars(options))

from tfx.types import Channel, standard_artifacts
from tfx_convoy.cli.main import app
from tfx_convoy.components import Trainer
from tfx_convoy.pipelines import standard_pipeline
app([*sys.argv[1:], "--label-noise", "0.25", "--dry-run"], standalone_mode=False)
trainer = Trainer(examples=Channel(standard_artifacts.Examples), run_fn="a.b", label_noise=0.5)
print(trainer.exec_properties["convoy_options"], inspect.signature(standard_pipeline))
"""


def test_a_new_field_is_at_once_a_flag_and_an_argument(tmp_path, data):
    arguments = Run(tmp_path, data).arguments()
    output = subprocess.check_output([sys.executable, "-c", NEW_OPTION, *arguments], text=True)
    for shown in ('"label_noise": 0.25', '"label_noise":0.5', "label_noise: float = 0.0"):
        assert shown in output
