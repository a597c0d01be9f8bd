"""The nodes of a run under launcher manual, which a test starts and ends as a scheduler would."""

import contextlib
import subprocess

from tests.support import forks
from tests.support.runs import CLI


class Nodes(contextlib.ExitStack):
    def __init__(self, run):
        super().__init__()
        self._run = run
        self.processes = {}

    def start(self, *numbers):
        for number in numbers:
            command = [*CLI, "join", self._run.dir, f"--node={number}", "--host=127.0.0.1"]
            with open(self._run.folder / f"node-{number}.log", "a") as log:
                process = forks.Popen(
                    command, stdout=log, stderr=subprocess.STDOUT, env=self._run.environment
                )
            self.callback(process.wait)
            self.callback(process.kill)
            self.processes[number] = process

    def kill(self, number):
        self.processes[number].kill()
        self.processes.pop(number).wait()

    def exit_codes(self, seconds=120):
        return {number: process.wait(seconds) for number, process in self.processes.items()}
