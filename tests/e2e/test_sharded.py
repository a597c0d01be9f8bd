import re

import pytest

from tests.support.runs import CHECKOUT, cli


@pytest.mark.soak
def test_a_model_from_the_mesh_passes_the_serving_check_and_evaluator(tmp_path):
    output = cli("run", CHECKOUT / "pipelines/sharded/pipeline.py", cwd=tmp_path)
    assert "table/embeddings [32768, 8] along ('model', None): 0.5 MB" in output
    assert "pushed to" in output
    on_jax = float(re.search(r"evaluation +loss [\d.]+, auc ([\d.]+)", output)[1])
    assert float(re.search(r"Evaluator +auc ([\d.]+)", output)[1]) == pytest.approx(
        on_jax, abs=0.002
    )
