#!/usr/bin/env python3
"""Test the oldest client or server that we allow, and the newest that the registries have.

    .venv/bin/python infra/compat.py [CELL ...]

Each cell is a fresh install of tfx-convoy with some extras, and without the lock. It is kept in
.venv/compat, so delete that folder to look for newer releases.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

from bootstrap import CHECKOUT

FOLDER = Path(sys.prefix, "compat")
TOOLS = ("hatchling", "hypothesis", "pip", "psutil", "pytest", "pytest-xdist")
STORES = ("tests/storage", "tests/faults/test_object_stores.py")
TESTS = {
    "kubernetes": ("tests/launchers/test_kubernetes.py",),
    "ray": ("tests/launchers/test_ray.py",),
    "vertex": ("tests/launchers/test_vertex.py",),
    "kubeflow": ("tests/schedules",),
    "s3": STORES,
    "gcs": STORES,
}
EVERYWHERE = ("tests/launchers/test_slurm.py", "tests/training/test_keras_internals.py")
SHOWN = ("keras", "kubernetes", "ray", "google-cloud-aiplatform", "kfp", "s3fs", "gcsfs")
SHOWN_BESIDE_KERAS = ("keras-hub", "keras-rs", "keras-tuner", "mlflow-skinny")
BESIDE_KERAS = ("keras-hub", "keras-rs", "huggingface-hub", "safetensors", "pandas")
KERAS_TESTS = ("tests/ecosystem", "tests/training/test_keras_internals.py", "tests/tuning")
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"


class Cell(NamedTuple):
    extras: tuple[str, ...]
    is_oldest: bool = False
    servers: tuple[str, ...] = ()
    """Arguments of fetch_servers.py. A cell with none starts neither server."""
    has_libraries: bool = False
    """Whether it tests Keras with the libraries that build on it, in place of the clients."""


CELLS = {
    "oldest": Cell(tuple(TESTS), True, ("--debian=bookworm", "--kubernetes=1.33")),
    "newest": Cell(("kubernetes", "ray", "vertex", "s3", "gcs"), False, ("--debian=testing",)),
    # Apart, since kfp holds the Kubernetes client back.
    "newest-kfp": Cell(("kubeflow", "vertex")),
    "oldest-keras": Cell(("tune", "mlflow"), is_oldest=True, has_libraries=True),
    "newest-keras": Cell(("tune", "mlflow"), has_libraries=True),
}


def oldest_allowed(extras: tuple[str, ...]) -> list[str]:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    named = [each for extra in extras for each in project["optional-dependencies"][extra]]
    named += [each for each in project["dependencies"] if each.startswith("keras")]
    return [re.sub(",.*", "", each).replace(">=", "==") for each in named]


def install(folder: Path, cell: Cell) -> None:
    uv = [str(Path(sys.executable).with_name("uv")), "--quiet", "--system-certs", "--no-config"]
    uv += ["--cache-dir", str(FOLDER / "cache")]
    python = str(Path(sys.base_prefix, "bin/python3"))
    subprocess.run([*uv, "venv", "--allow-existing", "--python", python, folder], check=True)
    wanted = ["--editable", f"{CHECKOUT}[{','.join(cell.extras)}]", *TOOLS]
    wanted += oldest_allowed(() if cell.has_libraries else cell.extras) if cell.is_oldest else []
    wanted += BESIDE_KERAS if cell.has_libraries else ()
    subprocess.run([*uv, "pip", "install", "--python", folder, *wanted], check=True)
    if cell.has_libraries:  # The tests have no network.
        files = ("config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt")
        download = [str(folder / "bin/hf"), "download", PRETRAINED, *files]
        subprocess.run([*download, "--local-dir", FOLDER / "pretrained"], check=True)
    if cell.servers:
        fetch = [sys.executable, str(CHECKOUT / "infra/fetch_servers.py"), str(folder / "servers")]
        subprocess.run([*fetch, *cell.servers], check=True)


def versions(folder: Path) -> list[str]:
    """Read off the names of files that the packages bring."""
    found = [
        f"{name} {each.stem.partition('-')[2]}"
        for name in (*SHOWN, *SHOWN_BESIDE_KERAS)
        for each in folder.glob(f"lib/*/site-packages/{name.replace('-', '_')}-*.dist-info")
    ]
    for each in folder.glob("servers/kubernetes/conda-meta/kubernetes-server-*"):
        found.append(f"Kubernetes server {each.stem.split('-')[2]}")
    for each in folder.glob("servers/slurm/usr/lib/*/slurm-wlm/libslurmfull.so"):
        release = re.search(rb"\0(2\d\.(?:02|05|08|11)\.\d+)\0", each.read_bytes())
        found.append(f"Slurm {release[1].decode() if release else '?'}")
    return found


def passes(folder: Path, cell: Cell) -> bool:
    extras = cell.extras if cell.servers else cell.extras[:1]
    tests = [*KERAS_TESTS] if cell.has_libraries else [x for name in extras for x in TESTS[name]]
    tests += EVERYWHERE if cell.servers else ()
    environment = os.environ | {"CI": "true", "LOCKED_ENVIRONMENT": sys.prefix}
    environment["PRETRAINED_MODEL"] = str(FOLDER / "pretrained")
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    pytest = [str(folder / "bin/python"), "-m", "pytest", "--numprocesses=2", "-m", "not locked"]
    return not subprocess.call([*pytest, *dict.fromkeys(tests)], cwd=CHECKOUT, env=environment)


def main() -> None:
    names = sys.argv[1:] or list(CELLS)
    if unknown := set(names) - CELLS.keys():
        sys.exit(f"compat: there is no cell {min(unknown)}; there are {', '.join(CELLS)}")
    results = {}
    for name in names:
        install(FOLDER / name, CELLS[name])
        results[name] = passes(FOLDER / name, CELLS[name])
    for name, has_passed in results.items():
        print(f"{name} {'passes' if has_passed else 'FAILS'}: {', '.join(versions(FOLDER / name))}")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
