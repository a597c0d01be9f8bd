"""The Ray job's entry point: holds a placement group, and keeps an agent in each bundle."""

import os
import subprocess
import sys
import time
from types import ModuleType
from typing import TYPE_CHECKING

from tfx_convoy.documents import Record
from tfx_convoy.errors import RelaunchError, StoppedError
from tfx_convoy.system import linux

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.util.placement_group import PlacementGroup

WAITING = "tfx-convoy waits: "
"""It starts a line of the job's log. With nothing after it, the wait is over."""

_SOUND_SECONDS = 600  # A node that has lived so long was not crashing in a loop.
_LEAVE_SECONDS = 10  # The others have this long, once one has seen the job's end.


class RayPlan(Record):
    nodes: int
    bundle: dict[str, float]
    labels: dict[str, str]
    command: list[str]
    env: dict[str, str]
    most_relaunches: int
    time_limit_minutes: int | None
    may_lack_nodes: bool = False


def run_node(command: list[str], env: dict[str, str]) -> int:
    """The agent gets a process of its own, since it handles signals and adopts children."""
    import ray

    parent = os.getpid()
    return subprocess.call(
        [*command, f"--host={ray.util.get_node_ip_address()}"],
        env=os.environ | env,
        preexec_fn=lambda: linux.die_with_parent(parent),
    )


def _place(ray: ModuleType, plan: RayPlan) -> "PlacementGroup":
    labels = {"bundle_label_selector": [plan.labels] * plan.nodes} if plan.labels else {}
    group = ray.util.placement_group([plan.bundle] * plan.nodes, "PACK", **labels)
    if not group.wait(2):
        whole = {name: ray.cluster_resources().get(name, 0) for name in plan.bundle}
        wanted = f"{plan.nodes} x {plan.bundle | plan.labels}"
        print(f"{WAITING}the job needs {wanted}, and the whole cluster has {whole}", flush=True)
        while not group.wait(60):
            pass
    print(WAITING, flush=True)
    return group


def _drive(plan: RayPlan) -> int:
    os.environ["RAY_COLOR_PREFIX"] = "0"  # The log is quoted in error messages.
    import ray

    ray.init()
    group, resources = _place(ray, plan), dict(plan.bundle)
    task = ray.remote(
        num_cpus=resources.pop("CPU"),
        num_gpus=resources.pop("GPU", 0),
        memory=resources.pop("memory", None),
        resources=resources,
        max_retries=0,
    )(run_node)
    running: dict[ObjectRef, tuple[int, float]] = {}
    relaunches = [0] * plan.nodes

    def start(node: int) -> None:
        where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, node)
        call = task.options(scheduling_strategy=where).remote
        running[call([*plan.command, f"--node={node}"], plan.env)] = node, time.monotonic()

    for node in range(plan.nodes):
        start(node)
    deadline = time.monotonic() + 60 * (plan.time_limit_minutes or float("inf"))
    outcome = StoppedError.exit_code
    while running and time.monotonic() < deadline:
        for ended in ray.wait(list(running), timeout=1)[0]:
            node, started = running.pop(ended)
            try:
                code = int(ray.get(ended))
            except ray.exceptions.RayError as error:  # Ray moves the bundle of a lost machine
                print(f"node {node} was lost: {error}", flush=True)
                code = -9
            if 0 <= code < 128:
                if code or (node == 0 and not plan.may_lack_nodes):
                    return code
                if plan.may_lack_nodes:  # Any may be the chief, and one may wait for a machine.
                    outcome, deadline = 0, time.monotonic() + _LEAVE_SECONDS
                continue
            is_sound = (
                code == RelaunchError.exit_code or time.monotonic() - started > _SOUND_SECONDS
            )
            relaunches[node] = 0 if is_sound else relaunches[node] + 1
            if relaunches[node] > plan.most_relaunches:
                return RelaunchError.exit_code
            start(node)
    return outcome


if __name__ == "__main__":
    # From its own module, so that Ray sends the task by name and not as pickled code.
    from tfx_convoy.launchers import ray_driver

    sys.exit(ray_driver._drive(ray_driver.RayPlan.model_validate_json(sys.argv[1])))
