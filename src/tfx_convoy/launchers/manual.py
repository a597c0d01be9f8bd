"""Leaves it to the user to start the nodes, under a scheduler that has no launcher."""

import shlex

from tfx_convoy.config.clusters import Manual
from tfx_convoy.launchers.platform import JobState
from tfx_convoy.run import launch as files
from tfx_convoy.run.launch import Launch
from tfx_convoy.run.status import Status


class ManualPlatform:
    def __init__(self, settings: Manual) -> None:
        self._settings = settings

    def render(self, launch: Launch) -> str:
        job = launch.job
        count, unit = job.agents, "node"
        if job.distribution.strategy == "mpi":
            count, unit = job.distribution.workers, "MPI rank"
        whom = f"each of {count} {unit}s" if count > 1 else f"one {unit}"
        return f"Have your scheduler run this on {whom}:\n{shlex.join(launch.command)}"

    def submit(self, launch: Launch) -> None:
        """The record in the run directory is all that the nodes need."""

    def look(self, launch: Launch) -> JobState:
        return JobState("ended" if files.END in launch.files() else "live")

    def cancel(self, launch: Launch) -> None:
        """Nodes that start later find the launch over, and leave."""
        status = Status(total_steps=launch.job.steps, state="stopped")
        launch.folder.write(files.END, status.to_bytes())

    def output(self, launch: Launch) -> str:
        return "See your scheduler's log."
