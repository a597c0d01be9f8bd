"""What can be read off the file. `make images` builds it, and runs in it."""

import re
import subprocess
import sys
import tomllib

from tests.support.runs import CHECKOUT

TEXT = (CHECKOUT / "infra/Dockerfile").read_text()


def test_only_beams_worker_runs_as_root():
    stages = dict(re.findall(r"(?ms)^FROM \w+ AS ([\w-]+)$(.*?)(?=^FROM|\Z)", TEXT))
    assert {"cpu", "gpu", "tpu", "tfx-gpu", "beam"} <= stages.keys()
    del stages["beam"]
    assert {stage.strip().splitlines()[-1] for stage in stages.values()} == {"USER 1000"}


def test_what_it_copies_and_installs_exists():
    sources = [word for line in re.findall("(?m)^COPY ([^-].+) ", TEXT) for word in line.split()]
    kept = re.findall("!(.+)", (CHECKOUT / "infra/Dockerfile.dockerignore").read_text())
    assert sorted(sources) == sorted(name for name in kept if (CHECKOUT / name).exists())
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = re.search(r"/source\[(.+)\]", TEXT)[1].split(",")
    assert set(extras) <= project["optional-dependencies"].keys()


def test_the_image_with_tfx_gets_the_libraries_of_tensorflows_cuda_extra():
    code = re.search(r'RUN python -c "(.+?)"', TEXT.replace("\\\n", ""))[1]
    listed = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert all(line.startswith("nvidia-") for line in listed)
    assert {"cusolver", "cudnn", "nccl"} <= {line.split("-")[1] for line in listed}


def test_beams_boot_program_is_of_the_locked_release():
    locked = re.search(r"(?m)^apache-beam==(\S+)", (CHECKOUT / "requirements.txt").read_text())[1]
    assert re.findall(r"--from=apache/beam_python3\.11_sdk:(\S+)", TEXT) == [locked]
