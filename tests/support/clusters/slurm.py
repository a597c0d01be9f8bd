"""A real Slurm of two nodes, each with two pretended GPUs."""

import contextlib
import getpass
import os
import shlex
import subprocess

import pytest

from tests.support.runs import wait_for
from tests.support.servers import daemon, fetched, free_port, kill_tree, require_isolation

NODES = ["127.0.0.2", "127.0.0.3"]


def debian_program(name):
    """The command line that runs an unpacked program with its libraries."""
    root = fetched("slurm")
    places = (root / folder / name for folder in ("usr/bin", "usr/sbin", "bin"))
    program = next(place for place in places if place.is_file())
    folders = [
        *root.glob("usr/lib/*/slurm-wlm"),
        *root.glob("usr/lib/*-gnu"),
        *root.glob("lib/*-gnu"),
    ]
    if any(root.glob("*/*-gnu/libc.so.6")) or any(root.glob("usr/lib/*-gnu/libc.so.6")):
        return [str(program)]  # of another Debian, and patched to find them
    return ["env", f"LD_LIBRARY_PATH={':'.join(map(str, folders))}", str(program)]


def slurm_release():
    shown = subprocess.check_output([*debian_program("slurmd"), "-V"], text=True)
    return tuple(int(part) for part in shown.split()[1].split(".")[:2])


class SlurmCluster:
    launcher = "slurm"
    refused = (["partition=nowhere"], "Slurm refused the request:\n.*invalid partition")
    unschedulable = (
        ["resources.time_limit_minutes=9999"],
        r"cannot run.*Partition(TimeLimit|Config)",
    )

    def __init__(self, folder, python):
        self.folder = folder
        self.settings = [f"python={python}"]

    def ask(self, *command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def jobs(self, *, live=False):
        return self.ask("squeue", "-h", "-ao", "%j", *([] if live else ["-t", "all"])).split()

    def replace_node(self, agents):
        kill_tree(agents[1].pid)

    def fail_next_requests(self):
        (self.folder / "flaky").touch()

    def job_id(self):
        return self.ask("squeue", "-h", "-o", "%i").strip()


def _configuration(folder, plugins):
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": f"{os.uname().nodename.partition('.')[0]}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmUser": getpass.getuser(),
        "SlurmdUser": getpass.getuser(),
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1,sched_min_interval=0",
        "GresTypes": "gpu",
        "MailProg": "/bin/true",
        "MinJobAge": 3600,
        "PluginDir": plugins,
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdLogFile": folder / "%n-steps.log",
        "SlurmdPidFile": folder / "%n.pid",
    }
    lines = [f"{name}={value}" for name, value in settings.items()]
    lines += [f"NodeName={n} Port={free_port()} CPUs=4 RealMemory=8000 Gres=gpu:2" for n in NODES]
    partitions = {"all": "Default=YES", "hidden": "Hidden=YES", "small": "MaxNodes=1"}
    lines += [f"PartitionName={n} Nodes=ALL MaxTime=60 State=UP {x}" for n, x in partitions.items()]
    return "\n".join([*lines, ""])


@contextlib.contextmanager
def slurm_cluster(folder, python):
    require_isolation()
    (plugins,) = fetched("slurm").glob("usr/lib/*/slurm-wlm")
    (folder / "slurm.conf").write_text(_configuration(folder, plugins))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
    cgroups = "disabled" if slurm_release() >= (24, 5) else "cgroup/v1"
    (folder / "cgroup.conf").write_text(f"CgroupPlugin={cgroups}\n")
    (tools := folder / "bin").mkdir()
    for name in ("sbatch", "srun", "squeue", "scancel", "scontrol", "sinfo", "slurmstepd"):
        script = f'exec {shlex.join(debian_program(name))} "$@"'
        if name == "sbatch":  # the job is taken, and the answer is lost
            lost = f"{script.removeprefix('exec ')}; echo Socket timed out >&2; exit 1"
            script = f"if rm {folder}/flaky 2>/dev/null; then {lost}; fi\n{script}"
        if name == "squeue":  # root sees all partitions, whatever it asks for
            script = script.replace("exec ", "exec unshare --map-user=65534 --map-group=65534 ")
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    # getaddrinfo gives no IPv4 address while 127.0.0.1 is the only one.
    subprocess.run([*debian_program("ip"), "addr", "replace", f"{NODES[0]}/8", "dev", "lo"])
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", str(tools), prepend=":")
        stack.enter_context(daemon([*debian_program("slurmctld"), "-D"], folder / "controller.log"))
        for node in NODES:
            command = [
                *debian_program("slurmd"),
                "-D",
                "-vvv",
                "-N",
                node,
                "-d",
                tools / "slurmstepd",
            ]
            stack.enter_context(daemon(command, folder / f"{node}.log"))
        cluster = SlurmCluster(folder, python)
        wait_for(
            lambda: cluster.ask("sinfo", "-hNp", "all", "-o", "%T").split() == ["idle"] * 2, 30
        )
        yield cluster
        cluster.ask("scancel", "--partition=all")
        wait_for(lambda: not cluster.jobs(live=True), 60)
