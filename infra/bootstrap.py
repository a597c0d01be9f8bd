#!/usr/bin/env python3
"""Make a Python environment in which TFX 1.21 installs and runs.

    python3 infra/bootstrap.py FOLDER

The wheels of ml-metadata and tensorflow-data-validation need glibc 2.39. Where the system's is
older, the environment gets its own, and a copy of the interpreter that loads it. No root is needed,
and nothing is written outside FOLDER. This file uses the standard library alone.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
LOCK = CHECKOUT / "requirements.txt"
PYTHONS = ((3, 11), (3, 12), (3, 13))
NEEDED_GLIBC = (2, 39)
INSTALLER = "uv==0.13.15"
GLIBC_TOOLS = ("py-rattler==0.30.0", "patchelf==0.19.3.0")
GLIBC_PACKAGES = ("sysroot_linux-64=2.39", "libstdcxx>=14")
SYSTEM_LIBRARIES = ("/usr/lib/x86_64-linux-gnu", "/usr/lib64")
STAMP = "bootstrap.stamp"

FETCH_CONDA_PACKAGES = """
import asyncio, os, sys
import rattler

async def fetch(prefix, cache, *specs):
    records = await rattler.solve(
        ["conda-forge"], specs, gateway=rattler.Gateway(cache_dir=cache),
        virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=cache, show_progress=False)

asyncio.run(fetch(*sys.argv[1:]))
os._exit(0)  # rattler's threads can crash the interpreter while it shuts down
"""


class BootstrapError(Exception):
    """A problem that the user can mend; shown without a traceback."""


def system_glibc() -> tuple[int, ...]:
    name, version = platform.libc_ver()
    if name != "glibc" or platform.machine() != "x86_64":
        raise BootstrapError(
            f"TFX 1.21 needs x86-64 Linux with glibc, and this is {platform.platform()}; "
            "use such a machine or a container"
        )
    return tuple(int(part) for part in version.split(".")[:2])


def run(purpose: str, *command: str | Path, scratch: Path) -> None:
    """Run one step, with its caches and temporary files kept under `scratch`."""
    print(f"bootstrap: {purpose}", flush=True)
    environment = os.environ | {
        "PIP_NO_CACHE_DIR": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PYTHONPATH": str(scratch / "tools"),
        "TMPDIR": str(scratch),
        "UV_CACHE_DIR": str(scratch / "cache"),
        "XDG_CACHE_HOME": str(scratch / "cache"),
    }
    result = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if result.returncode:
        raise BootstrapError(f"failed while {purpose}:\n{result.stdout}")


def fetch_tools(requirements: list[str], scratch: Path) -> None:
    try:
        import ensurepip  # noqa: F401
    except ImportError:
        raise BootstrapError(
            f"{sys.executable} lacks Python's ensurepip module; on Debian, install python3-venv"
        ) from None
    venv.create(scratch / "pip", with_pip=True, symlinks=True)
    pip = (scratch / "pip/bin/python", "-m", "pip")
    target = ("--target", scratch / "tools")
    run("fetching the installer", *pip, "install", *target, *requirements, scratch=scratch)


def add_private_glibc(folder: Path, scratch: Path) -> None:
    """Replace the environment's interpreter link by a copy that loads a newer glibc."""
    prefix = folder / "glibc"
    fetch = (sys.executable, "-c", FETCH_CONDA_PACKAGES, prefix, scratch / "conda")
    run("fetching glibc 2.39", *fetch, *GLIBC_PACKAGES, scratch=scratch)

    python = folder / "bin/python"
    original = python.resolve()
    for link in (folder / "bin").glob("python*"):
        link.unlink()
        if link != python:
            link.symlink_to(python.name)
    shutil.copy2(original, python)

    sysroot = prefix / "x86_64-conda-linux-gnu/sysroot/lib64"
    search_path = (sysroot, prefix / "lib", sysconfig.get_config_var("LIBDIR"), *SYSTEM_LIBRARIES)
    # One edit a call: patchelf can corrupt a binary when it is given several.
    for edit in (
        ("--set-interpreter", str(sysroot / "ld-linux-x86-64.so.2")),
        # Loaded first, the new libstdc++ wins over any that an extension module would find.
        ("--add-needed", "libstdc++.so.6"),
        # RPATH, unlike RUNPATH, also applies to the libraries that extension modules load.
        ("--force-rpath", "--set-rpath", ":".join(map(str, search_path))),
    ):
        patchelf = scratch / "tools/bin/patchelf"
        run(f"patching the interpreter ({edit[0]})", patchelf, *edit, python, scratch=scratch)


def install_packages(folder: Path, scratch: Path, *, editable: bool) -> None:
    uv = (scratch / "tools/bin/uv", "pip", "install", "--system-certs", "--no-config")
    # The lock is complete, and overrides one pin, so it must not be resolved again.
    install = (*uv, "--python", folder / "bin/python", "--no-deps", "--compile-bytecode")
    run("installing the locked packages (about 3 GB)", *install, "-r", LOCK, scratch=scratch)
    project = ("--editable", CHECKOUT) if editable else ("--reinstall", CHECKOUT)
    run("installing tfx-convoy", *install, *project, scratch=scratch)


def fingerprint(folder: Path) -> str:
    """Changes with anything that would make an existing environment stale."""
    digest = hashlib.sha256(f"{folder}\n{CHECKOUT}\n{sys.version}".encode())
    for source in (LOCK, CHECKOUT / "pyproject.toml", Path(__file__)):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def bootstrap(folder: Path, *, editable: bool) -> None:
    if sys.version_info[:2] not in PYTHONS:
        raise BootstrapError(
            f"this is Python {platform.python_version()}; run the bootstrap with 3.11, 3.12 or 3.13"
        )
    if ":" in str(folder):
        raise BootstrapError(f"{folder} has a colon, which search paths cannot hold; pick another")
    stamp = folder / STAMP
    if editable and stamp.exists() and stamp.read_text() == fingerprint(folder):
        return
    if folder.exists() and not stamp.exists() and (folder.is_file() or any(folder.iterdir())):
        raise BootstrapError(
            f"{folder} holds something that this bootstrap did not make; name a new or empty folder"
        )

    folder.mkdir(parents=True, exist_ok=True)
    stamp.write_text("unfinished")
    ready = folder / "interpreter.stamp"
    interpreter = f"{folder}\n{sys.version}"
    make_interpreter = not ready.exists() or ready.read_text() != interpreter
    private_glibc = make_interpreter and system_glibc() < NEEDED_GLIBC
    if make_interpreter:
        venv.create(folder, clear=True, symlinks=True)
        stamp.write_text("unfinished")
    with tempfile.TemporaryDirectory(dir=folder, prefix="scratch-") as name:
        scratch = Path(name)
        fetch_tools([INSTALLER, *(GLIBC_TOOLS if private_glibc else ())], scratch)
        if private_glibc:
            add_private_glibc(folder, scratch)
        ready.write_text(interpreter)
        install_packages(folder, scratch, editable=editable)
    stamp.write_text(fingerprint(folder))
    print(f"bootstrap: {folder} is ready")


def main() -> None:
    parser = argparse.ArgumentParser(description="Make a Python environment with TFX 1.21.")
    parser.add_argument("folder", type=Path, help="a new folder, or one that this script made")
    parser.add_argument(
        "--editable", action="store_true", help="link to this checkout, for work on tfx-convoy"
    )
    arguments = parser.parse_args()
    try:
        bootstrap(arguments.folder.resolve(), editable=arguments.editable)
    except (BootstrapError, OSError) as error:
        sys.exit(f"bootstrap: {error}")


if __name__ == "__main__":
    main()
