"""What `tfx-convoy serve` serves, and the commands that start the real TF Serving on it."""

import csv
import io
import posixpath
import shutil
import socket
import subprocess
from dataclasses import dataclass
from typing import Literal, Self

from tfx_convoy import storage
from tfx_convoy.errors import InputError
from tfx_convoy.run import rundir
from tfx_convoy.serving.model_config import read_config
from tfx_convoy.serving.options import SERVING_VERSION
from tfx_convoy.serving.registry import Registry
from tfx_convoy.storage import Store

ServerKind = Literal["auto", "native", "docker", "preview"]

BINARY = "tensorflow_model_server"
IMAGE = f"tensorflow/serving:{SERVING_VERSION}"


@dataclass(frozen=True)
class Serving:
    folder: str
    name: str
    config_file: str | None
    """It is None for versions that another pusher made, of which the highest is served."""
    host: str
    port: int
    rest_port: int

    @classmethod
    def of(cls, folder: str, host: str, port: int, rest_port: int, *, prepare: bool) -> Self:
        registry = Registry(folder)
        store, config = registry.store, Store(registry.config.url)
        if not registry.versions() and (not store.exists("") or store.exists(rundir.SAVED_MODEL)):
            raise InputError(
                f"{folder} is not a folder of numbered versions; give the one that Pusher pushes to"
            )
        has_config = config.exists("")
        is_empty = not has_config and not registry.versions()
        if is_empty and prepare:
            config.write("", b"model_config_list {}\n")  # The first push fills it.
        config_file = config.root if has_config or is_empty else None
        return cls(store.root, registry.history.model_name, config_file, host, port, rest_port)

    def base_paths(self) -> dict[str, str]:
        """Map each folder of versions from where the config has it to where it is."""
        entries = read_config(self.config_file).model_config_list.config if self.config_file else []
        paths = {e.base_path: self.folder if e.name == self.name else e.base_path for e in entries}
        return paths or {self.folder: self.folder}


def check_ports(serving: Serving) -> None:
    """A second TF Serving would share the first one's gRPC port, and take half of its requests."""
    for port in filter(None, (serving.port, serving.rest_port)):
        with socket.socket(socket.AF_INET6 if ":" in serving.host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((serving.host.strip("[]"), port))
            except OSError as error:
                raise InputError(
                    f"cannot listen on {serving.host}, port {port}: {error.strerror}; "
                    "stop what has it, or choose --port and --rest-port"
                ) from None


def available_kind() -> ServerKind:
    if shutil.which(BINARY):
        return "native"
    has_docker = (
        shutil.which("docker")
        and not subprocess.run(["docker", "info"], capture_output=True).returncode
    )
    return "docker" if has_docker else "preview"


def native_command(serving: Serving) -> list[str]:
    for named, actual in serving.base_paths().items():
        if named != actual:
            raise InputError(
                f"{serving.config_file} has the versions at {named}, but they are at {actual}; "
                "use --server docker or --server preview"
            )
    return [BINARY, *_flags(serving, serving.port, serving.rest_port)]


def docker_command(serving: Serving, image: str) -> list[str]:
    """The config's folder is mounted, because a mounted file would not follow its replacement."""
    mounts = serving.base_paths()
    if serving.config_file:
        mounts.setdefault(folder := posixpath.dirname(serving.config_file), folder)
    command = ["docker", "run", "--rm", "--init", "--entrypoint", BINARY]
    for outside, inside in ((serving.port, 8500), (serving.rest_port, 8501)):
        command += ["--publish", f"{serving.host}:{outside}:{inside}"]
    for target, source in mounts.items():
        if storage.is_local(source):
            fields = io.StringIO()  # Docker reads them as a line of CSV
            csv.writer(fields).writerow(
                ["type=bind", f"source={source}", f"target={target}", "readonly"]
            )
            command += ["--mount", fields.getvalue().removesuffix("\r\n")]
    return [*command, image, *_flags(serving, 8500, 8501)]


def _flags(serving: Serving, port: int, rest_port: int) -> list[str]:
    if serving.folder.startswith("s3://"):
        raise InputError(
            "TF Serving cannot read s3://; sync it to a folder, or use --server preview"
        )
    if not (serving.port and serving.rest_port):
        raise InputError("only the preview server can pick its ports; name both")
    flags = [f"--port={port}", f"--rest_api_port={rest_port}"]
    if serving.config_file is None:
        return [*flags, f"--model_name={serving.name}", f"--model_base_path={serving.folder}"]
    return [
        *flags,
        f"--model_config_file={serving.config_file}",
        "--model_config_file_poll_wait_seconds=1",
        # Labels are read before any version is loaded, so without this the server cannot start.
        "--allow_version_labels_for_unavailable_models=true",
        # Or a failed load would show only after five minutes, when a push has given up.
        "--max_num_load_retries=0",
    ]
