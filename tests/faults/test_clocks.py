"""Another host owns the run, and its clock is an hour off."""

import time

import pytest

from tests.support.runs import Run
from tests.support.servers import repeating
from tfx_convoy.errors import InputError
from tfx_convoy.launchers import cluster
from tfx_convoy.run import admission, status
from tfx_convoy.run.launch import read_launch
from tfx_convoy.run.rundir import RunDirectory, claim_file, status_file
from tfx_convoy.storage import lease
from tfx_convoy.system.linux import ProcessIdentity

ELSEWHERE = ProcessIdentity(host="elsewhere", pid=1, pid_space="another", started=1)


@pytest.fixture(params=[-3600, 3600], ids=["behind", "ahead"])
def owned(request, data, tmp_path, monkeypatch):
    """The launch, its directory, and the way in which the owner renews its lease."""
    for module in (lease, cluster):
        monkeypatch.setattr(module, "EXPIRY_SECONDS", 1.5)
    monkeypatch.setattr(status, "_SILENT_SECONDS", 1.5)
    run = Run(tmp_path, data, launcher="manual")
    run.call(detach=True)
    launch, directory = read_launch(str(run.dir)), RunDirectory(str(run.dir))
    directory.create(claim_file(1))

    def renew():
        fields = {"owner": ELSEWHERE, "launch": launch.name, "total_steps": 200}
        now = status.Status(state="training", updated_at=time.time() + request.param, **fields)
        directory.write(status_file(1), now.to_bytes())

    renew()
    return launch, directory, renew


def admit(launch):
    return admission.admit(launch.job, print, lambda: None)[0]


def test_a_live_run_is_not_evicted_or_shown_as_dead(owned):
    launch, directory, renew = owned
    with repeating(renew):
        with pytest.raises(InputError, match="in use by another run"):
            admit(launch)
        assert status.read_status(directory).state == "training"
        updates = cluster.live_job(directory.root).follow()
        assert [next(updates).state for _ in range(4)][1:] == ["training"] * 3


def test_a_dead_run_is_seen_to_be_dead_and_taken_over(owned):
    launch, directory, _ = owned
    assert status.read_status(directory).state == "interrupted"
    updates = cluster.live_job(directory.root).follow()
    assert "recovering" in (next(updates).state for _ in range(100))
    assert admit(launch).term == 2
