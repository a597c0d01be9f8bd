import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import CHECKOUT

PAGES = [CHECKOUT / "README.md", *CHECKOUT.glob("[a-z]*/*.md"), *CHECKOUT.glob("components/*/*.md")]


def test_the_model_module_page_runs_as_written(data, tmp_path):
    page = (CHECKOUT / "docs/model-module.md").read_text()
    module, commands, *_ = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    (tmp_path / "model.py").write_text(module)
    (tmp_path / "data").symlink_to(data.folder)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, env=environment)
    assert b"finished at step 300 of 300" in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            assert f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower().replace("-", " ")
