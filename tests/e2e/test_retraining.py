"""pipelines/retraining, as cron would run it night after night."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.runs import CHECKOUT, cli
from tfx_convoy.serving.registry import Registry
from tfx_convoy.storage import lock


@pytest.mark.soak
def test_models_are_pushed_replaced_and_refused_as_spans_arrive(tmp_path):
    shutil.copytree(CHECKOUT / "pipelines", tmp_path / "pipelines")
    root, module = tmp_path / "runs/retraining", tmp_path / "pipelines/taxi/model.py"
    fewer = 'NUMERIC, CATEGORICAL = ["fare"], ["payment_type", "company"]\n'  # to save a minute
    module.write_text(module.read_text() + fewer)

    def arrive():
        subprocess.run([sys.executable, "pipelines/retraining/arrive.py"], cwd=tmp_path, check=True)

    def run(expect=0):
        return cli("run", "pipelines/retraining/pipeline.py", cwd=tmp_path, expect=expect)

    def serving():
        return Registry(str(root / "serving")).labels()["stable"]

    arrive()
    assert "Warm start" not in run()
    first = serving()

    arrive()
    output = run()
    assert "Spans 1, 2: 3,002 rows" in output
    assert re.search(r"Warm start: loaded (\d+) of \1 weights", output)
    assert (second := serving()) > first

    output = run()
    assert f"Nothing is new since the run on span 2, which pushed version {second}." in output
    assert "done in" not in output
    with lock.locked(f"{root}/artifacts/.tfx-convoy/lock", str(root)):
        assert "another run of this pipeline is under way" in run(expect=2)

    module.write_text(module.read_text().replace("Adam(3e-3)", "Adam(3.0)"))
    assert re.search(r"\n  auc +0\.\d+ +>= baseline -0\.01 +0\.9\d* +all rows\n", run(expect=3))
    assert "which was refused" in run()

    arrive()
    broken = root / "data/span-3/trips.csv"
    broken.write_text(broken.read_text().replace(",Cash,", ",CSH,"))
    output = run(expect=2)
    assert re.search(r"span 3 is held.*\n  payment_type: 'Cash' was in .* is gone", output)
    assert "Training" not in output
    assert Registry(str(root / "serving")).versions() == [first, second]
    assert serving() == second
