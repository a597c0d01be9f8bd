#!/usr/bin/env python3
"""Fetch conda-forge's CPU build of PyTorch for the benchmarks, with a Python of its own.

python3 infra/fetch_torch.py FOLDER
"""

import sys
import tempfile
from pathlib import Path

from bootstrap import FETCH_CONDA_PACKAGES, GLIBC_TOOLS, BootstrapError, fetch_tools, run

PACKAGES = ("python=3.13", "pytorch 2.14.* cpu_mkl*", "numpy")


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    if (folder / "is_whole").exists():
        return
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        fetch_tools(list(GLIBC_TOOLS[:1]), scratch := Path(name))
        fetch = (sys.executable, "-c", FETCH_CONDA_PACKAGES, folder, scratch / "conda")
        run("fetching PyTorch", *fetch, *PACKAGES, scratch=scratch)
    (folder / "is_whole").touch()


if __name__ == "__main__":
    try:
        main()
    except BootstrapError as error:
        sys.exit(str(error))
