import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import CHECKOUT, wait_for
from tests.support.servers import accepts, kill_tree


@pytest.mark.soak
def test_each_command_of_the_tutorial_prints_what_the_page_shows(tmp_path):
    page = (CHECKOUT / "docs/tutorial.md").read_text()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
    printed = ""
    with contextlib.ExitStack() as stack:
        for language, text in re.findall(r"```(\w*)\n(.*?)```", page, re.DOTALL):
            if text.startswith("tfx-convoy serve"):
                server = stack.enter_context(subprocess.Popen(["sh", "-ec", text], **options))
                stack.callback(kill_tree, server.pid)
                wait_for(lambda: accepts(8500))
            elif language == "sh":
                ended = subprocess.run(["sh", "-ec", text], capture_output=True, **options)
                print(printed := ended.stdout + ended.stderr)
                assert ended.returncode == 0
            elif not language:
                assert [line for line in text.splitlines() if line not in printed] == []
