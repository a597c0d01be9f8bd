"""Has other processes carry out orders: some on this machine, or Beam's workers.

As a program, it reads an order from each line of its input, and prints each one's outcome.
"""

import contextlib
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator

from tfx_convoy.data.packing.orders import Outcome, PackOrder, carry_out_into, carry_out_json
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.run import rundir
from tfx_convoy.storage import Store
from tfx_convoy.system import linux

_WRONG_ARGUMENTS = 2  # This is how argparse exits.


def in_another_process(
    orders: list[PackOrder], beam_args: list[str] | None = None
) -> list[Outcome]:
    """Reading records is Python's work, which threads could not share."""
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), *(beam_args or [])]
    lines = "".join(f"{order.model_dump_json()}\n" for order in orders)
    ended = subprocess.run(command, input=lines, capture_output=True, text=True)
    print(ended.stderr, end="", file=sys.stderr)
    if not ended.returncode:
        return [Outcome.model_validate_json(line) for line in ended.stdout.splitlines()]
    last = ended.stderr.strip().rpartition("\n")[2]
    if ended.returncode == _WRONG_ARGUMENTS:
        raise InputError(f"Beam cannot pack the data: {last}; check the Beam arguments")
    raise ConvoyError(f"the process that packs {linux.describe_exit(ended.returncode)}: {last}")


def _on_beam(orders: list[str], arguments: list[str]) -> Iterator[str]:
    """Its workers need this package, and must reach the data and the packed copy's folder."""
    first = PackOrder.model_validate_json(orders[0])
    outcomes = Store(f"{first.run_dir}/{rundir.DATA}/beam-{uuid.uuid4().hex[:8]}")
    try:
        import apache_beam as beam

        pipeline = beam.Pipeline(argv=arguments)
    except (ImportError, ValueError) as error:
        print(" ".join(str(error).split()), file=sys.stderr)
        sys.exit(_WRONG_ARGUMENTS)
    with pipeline:
        pipeline | beam.Create(orders) | beam.Map(carry_out_into, outcomes.root)
    yield from (outcomes.read(name).decode() for name in outcomes.files(""))
    outcomes.delete_folder("")


def main() -> None:
    parent, *beam_args = sys.argv[1:]
    linux.die_with_parent(int(parent))
    orders = sys.stdin.read().splitlines()
    with contextlib.redirect_stdout(sys.stderr):
        outcomes = list(_on_beam(orders, beam_args) if beam_args else map(carry_out_json, orders))
    print(*outcomes, sep="\n", flush=True)
    os._exit(0)  # A store's client may have threads that never end.


if __name__ == "__main__":
    main()
