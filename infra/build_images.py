#!/usr/bin/env python3
"""Build the Dockerfile's targets with no image registry, for the tests to run.

    python3 infra/build_images.py TARGET ...

It needs root, and Debian's buildah, runc and mmdebstrap. The base is made here, to resemble
python:3.11-slim-trixie: a minimal Debian 13, with conda-forge's Python in /usr/local.
"""

from __future__ import annotations

import os
import shutil
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

from bootstrap import CHECKOUT, FETCH_CONDA_PACKAGES, GLIBC_TOOLS, BootstrapError, fetch_tools, run
from fetch_servers import debian_mirror

BASE = "localhost/tfx-convoy-base"
TRUSTED = "/etc/ssl/certs/ca-certificates.crt"


def buildah(*words: str | Path) -> str:
    done = subprocess.run(["buildah", *words], capture_output=True, text=True)
    if done.returncode:
        raise BootstrapError(f"buildah {words[0]} failed:\n{done.stdout[-2000:]}{done.stderr}")
    return done.stdout.strip()


def make_base(scratch: Path) -> None:
    root = scratch / "root"
    debian = ("--variant=minbase", "--include=ca-certificates,netbase", "trixie")
    run("making a Debian root", "mmdebstrap", *debian, root, debian_mirror(), scratch=scratch)
    fetch_tools(list(GLIBC_TOOLS[:1]), scratch)
    # Under a mount of its own, since a conda package remembers where it was installed.
    mounted = 'mount --bind "$0" /usr/local && exec "$@"'
    fetch = (sys.executable, "-c", FETCH_CONDA_PACKAGES, "/usr/local", scratch / "conda")
    inside = ("unshare", "--mount", "sh", "-c", mounted, root / "usr/local")
    (root / "usr/local/man").unlink()
    run("fetching Python", *inside, *fetch, "python=3.11", "pip", scratch=scratch)
    container = buildah("from", "scratch")
    buildah("add", container, root, "/")
    buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", container)
    buildah("config", "--env", "LANG=C.UTF-8", container)
    buildah("commit", "--rm", container, BASE)


def build(target: str, scratch: Path) -> None:
    """pip gets this machine's settings and certificates, which stay out of the image."""
    print(f"building tfx-convoy:{target}", flush=True)
    settings = scratch / "pip.conf"
    index = os.environ.get("PIP_INDEX_URL")
    settings.write_text(f"[global]\ncert = {TRUSTED}\n" + f"index-url = {index}\n" * bool(index))
    lent = {settings: "/etc/pip.conf", ssl.get_default_verify_paths().cafile or TRUSTED: TRUSTED}
    buildah(
        "build",
        *(f"--volume={source}:{place}:ro" for source, place in lent.items()),
        *(
            "--runtime=runc",
            "--network=host",
            "--pull=false",
            "--layers",
            f"--build-arg=BASE={BASE}",
        ),
        f"--ignorefile={CHECKOUT}/infra/Dockerfile.dockerignore",
        f"--file={CHECKOUT}/infra/Dockerfile",
        f"--target={target}",
        f"--tag=localhost/tfx-convoy:{target}",
        CHECKOUT,
    )


def main() -> None:
    if os.geteuid() or not all(map(shutil.which, ("buildah", "runc", "mmdebstrap"))):
        sys.exit("images: run this as root, after apt-get install buildah runc mmdebstrap")
    try:
        with tempfile.TemporaryDirectory(prefix="tfx-convoy-") as scratch:
            if BASE not in buildah("images", "--format", "{{.Name}}").split():
                make_base(Path(scratch))
            for target in sys.argv[1:]:
                build(target, Path(scratch))
    except BootstrapError as error:
        sys.exit(f"images: {error}")


if __name__ == "__main__":
    main()
