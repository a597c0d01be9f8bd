#!/usr/bin/env python3
"""Fetch the real Slurm and Kubernetes that the tests start, and the `ip` command.

    python3 infra/fetch_servers.py FOLDER [--debian SUITE] [--kubernetes VERSION]

Both are unpacked into FOLDER. No root is needed, and the system is not changed. What cannot be had
leaves its reason in a file, for the tests to skip with.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bootstrap import FETCH_CONDA_PACKAGES, GLIBC_TOOLS, BootstrapError, fetch_tools, run

DEBIAN_PACKAGES = ("slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins", "iproute2")
PROGRAMS = (
    "slurmctld",
    "slurmd",
    "slurmstepd",
    "sbatch",
    "srun",
    "squeue",
    "scancel",
    "scontrol",
    "sinfo",
    "ip",
)
DEBIAN_KEYS = "/usr/share/keyrings/debian-archive-keyring.gpg"


def apt_in(scratch: Path, *options: str) -> tuple[str, ...]:
    """An apt-get that keeps its lists and downloads there."""
    if not shutil.which("apt-get"):
        raise BootstrapError("this comes from Debian's packages, and there is no apt-get here")
    for folder in ("lists/partial", "archives/partial"):
        (scratch / folder).mkdir(parents=True, exist_ok=True)
    own = (f"Dir::State::Lists={scratch}/lists", f"Dir::Cache={scratch}", "Debug::NoLocking=1")
    return ("apt-get", *(f"--option={option}" for option in (*own, *options)))


def debian_mirror() -> str:
    """The one that this machine uses."""
    ask = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    for address in subprocess.run(ask, capture_output=True, text=True).stdout.split():
        if address.rstrip("/").endswith("/debian"):
            return address
    raise BootstrapError("apt has no Debian mirror among its sources; add one")


def fetch_slurm(target: Path, scratch: Path, suite: str | None) -> None:
    """That of another `suite` than this machine's comes with all its libraries, even libc."""
    options = []
    if suite:
        (scratch / "status").touch()
        source = f"deb [signed-by={DEBIAN_KEYS}] {debian_mirror()} {suite} main\n"
        (scratch / "sources.list").write_text(source)
        options = [f"Dir::State::Status={scratch}/status", f"Dir::Etc::SourceParts={scratch}/lists"]
        options.append(f"Dir::Etc::SourceList={scratch}/sources.list")
    apt = apt_in(scratch, *options)
    run("listing Debian's packages", *apt, "update", scratch=scratch)
    download = ("install", "--yes", "--download-only", "--reinstall", "--no-install-recommends")
    run("fetching Slurm", *apt, *download, *DEBIAN_PACKAGES, scratch=scratch)
    unpack = 'for package in "$2"/archives/*.deb; do dpkg --extract "$package" "$1"; done'
    run("unpacking Slurm", "sh", "-ec", unpack, "sh", target, scratch, scratch=scratch)
    # Debian would link the plain names, by which the daemons know what they are.
    for program in list(target.glob("usr/sbin/*-wlm")):
        program.rename(str(program).removesuffix("-wlm"))
    if suite:
        use_own_libraries(target, scratch)


def use_own_libraries(root: Path, scratch: Path) -> None:
    """A wrapper would not do: the daemons start themselves again, and jobs inherit variables."""
    fetch_tools(list(GLIBC_TOOLS[1:]), scratch)
    (loader,) = root.glob("**/*-gnu/ld-linux-x86-64.so.2")
    folders = [*root.glob("usr/lib/*/slurm-wlm"), *root.glob("usr/lib/*-gnu"), loader.parent]
    search = ("--force-rpath", "--set-rpath", ":".join(map(str, folders)))
    programs = [path for name in PROGRAMS for path in root.glob(f"**/*bin/{name}")]
    programs = [path for path in programs if not path.is_symlink()]
    patchelf, plugins = scratch / "tools/bin/patchelf", folders[0].glob("*.so")
    run(
        "giving Slurm its loader", patchelf, "--set-interpreter", loader, *programs, scratch=scratch
    )
    run("giving Slurm its libraries", patchelf, *search, *programs, *plugins, scratch=scratch)


def fetch_kubernetes(target: Path, scratch: Path, version: str | None) -> None:
    fetch_tools(list(GLIBC_TOOLS[:1]), scratch)
    fetch = (sys.executable, "-c", FETCH_CONDA_PACKAGES, target, scratch / "conda")
    server = f"kubernetes-server={version}" if version else "kubernetes-server>=1.31"
    run("fetching Kubernetes", *fetch, server, "etcd", scratch=scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fetch the servers that the tests start.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--debian", metavar="SUITE", help="whose Slurm; by default this machine's")
    parser.add_argument("--kubernetes", metavar="VERSION", help="by default the newest")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for name, fetch, version in (
        ("slurm", fetch_slurm, arguments.debian),
        ("kubernetes", fetch_kubernetes, arguments.kubernetes),
    ):
        problem, target = folder / f"{name}.problem", folder / name
        if target.exists() and not problem.exists():
            continue
        problem.write_text("its download did not finish")
        shutil.rmtree(target, ignore_errors=True)
        try:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                fetch(target, Path(scratch), version)
        except (BootstrapError, OSError) as error:
            problem.write_text(str(error))
            print(f"The {name} tests cannot run: {error}", file=sys.stderr)
        else:
            problem.unlink()


if __name__ == "__main__":
    main()
