import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tasks import make_job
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
