import re
import runpy

import numpy as np
import pytest

from tests.support.runs import CHECKOUT, cli
from tests.support.serving import preview

FOLDER = CHECKOUT / "pipelines/recommender"


@pytest.mark.soak
def test_the_served_models_recommend_films_that_suit_the_hidden_tastes(tmp_path):
    output = cli("run", FOLDER / "pipeline.py", cwd=tmp_path)
    assert "WARNING" not in output
    assert len(re.findall("pushed to", output)) == 2
    in_training, in_evaluator = re.findall(
        r"(?:evaluation  |Evaluator ).*liked_auc ([\d.]+)", output
    )
    assert float(in_evaluator) == pytest.approx(float(in_training), abs=0.002)

    affinity = runpy.run_path(str(FOLDER / "generate.py"))["affinities"]()
    client = runpy.run_path(str(FOLDER / "recommend.py"))
    with preview(tmp_path / "runs/recommender/serving/models.config") as server:
        url, users = server.addresses["rest"], np.arange(50)
        best = [client["recommend"](url, int(user) + 1, [])[0][0] - 1 for user in users]
        (query,) = client["predict"](url, "retrieval", "query", [{"user": 1, "history": [2, 3]}])
    assert len(query) == 16
    beaten = affinity[users] < affinity[users, best][:, None]
    assert beaten.mean() > 0.85  # a guess beats half of the films
