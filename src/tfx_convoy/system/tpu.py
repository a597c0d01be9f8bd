"""What a host can learn of its TPU without starting it, which only one process may do."""

import importlib.util
import os
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from tfx_convoy.errors import InputError

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# They are the TPUs from v2 to 7x.
_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_METADATA_SECONDS = 10


def is_usable() -> bool:
    return has_chips() and bool(importlib.util.find_spec("libtpu"))


def has_chips() -> bool:
    def ids(folder: Path) -> list[str]:
        return [(folder / name).read_text().strip() for name in ("vendor", "device")]

    found = [ids(folder) for folder in PCI_DEVICES.glob("*")]
    return any(vendor == _GOOGLE and device in _CHIPS for vendor, device in found)


def place_in_slice(environment: Mapping[str, str] = os.environ) -> tuple[int, list[str]]:
    """Find this host's number and all addresses, in GKE's variables or as libtpu does."""

    def ask(attribute: str) -> str:
        server = environment.get("GCE_METADATA_IP", "metadata.google.internal")
        url = f"http://{server}/computeMetadata/v1/instance/attributes/{attribute}"
        request = urllib.request.Request(url, headers={"Metadata-Flavor": "Google"})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=_METADATA_SECONDS) as answer:
            return str(answer.read().decode())

    try:
        number = environment.get("TPU_WORKER_ID") or ask("agent-worker-number")
        hosts = environment.get("TPU_WORKER_HOSTNAMES") or ask("worker-network-endpoints")
        return int(number), [host.rpartition(":")[2] for host in hosts.split(",")]
    except (OSError, ValueError) as error:
        raise InputError(
            f"nothing says which host of its TPU slice this is ({error}); "
            "set TPU_WORKER_ID and TPU_WORKER_HOSTNAMES, or give --node"
        ) from None
