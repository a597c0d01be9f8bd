import io

import pytest

from tfx_convoy.agent.log_uploader import LogUploader
from tfx_convoy.run.rundir import RunDirectory, output_log
from tfx_convoy.supervisor.script_output import ScriptOutput

pytestmark = pytest.mark.parametrize("bucket", ["s3"], indirect=True)


def append(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)


def test_each_byte_of_a_log_goes_up_twice_at_most(bucket, proxy, tmp_path):
    run, shown, text = RunDirectory(f"{bucket}/growing"), io.StringIO(), ""
    uploader, follower = LogUploader(run, str(tmp_path)), ScriptOutput(run.root, shown)
    for number in range(20):
        append(tmp_path / output_log(1), line := f"{number:999}\n")
        text += line
        uploader.upload(is_last=False)
        if number % 7 == 0:
            follower.show(is_last=True)
            assert shown.getvalue() == text
    assert sum(request.size for request in proxy.requests) == len(text)
    uploader.close()
    follower.show(is_last=True)
    assert shown.getvalue() == text == run.read(output_log(1)).decode()
    assert list(run.files("logs")) == ["term-1-output.log"]


def test_summaries_cost_a_fixed_multiple_of_their_size(bucket, proxy, tmp_path):
    run = RunDirectory(f"{bucket}/summaries")
    uploader = LogUploader(run, str(tmp_path))
    for _ in range(60):
        append(tmp_path / "tensorboard/events", "x" * 1000)
        uploader.upload(is_last=False)
    uploader.close()
    assert run.files("tensorboard") == {"events": 60_000}
    assert sum(request.size for request in proxy.requests) < 10 * 60_000


def test_a_replacement_adds_to_the_log_of_the_node_that_died(bucket, tmp_path):
    run = RunDirectory(f"{bucket}/replaced")
    for node, is_last in (("old", False), ("new", True)):
        uploader = LogUploader(run, str(tmp_path / node))
        for step in (1, 2):
            append(tmp_path / node / "logs/audit.jsonl", f'["{node}", {step}]\n')
            uploader.upload(is_last=is_last and step == 2)
    assert list(run.log_lines("audit")) == [["old", 1], ["old", 2], ["new", 1], ["new", 2]]
