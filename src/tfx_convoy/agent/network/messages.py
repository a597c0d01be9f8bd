"""Defines the messages between the leading agent and the others.

No code and no job spec travels here: each node reads those from the run directory.
"""

import functools
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from tfx_convoy.documents import Record
from tfx_convoy.run.events import Command, Event, Failure
from tfx_convoy.run.rundir import CheckpointId
from tfx_convoy.system.linux import ProcessStat


class Hello(Record):
    kind: Literal["hello"] = "hello"
    node: int
    host: str


class Prepare(Record):
    """End any workers, and get ready to start new ones."""

    kind: Literal["prepare"] = "prepare"


class Ready(Record):
    kind: Literal["ready"] = "ready"
    ports: list[int]


class Attempt(Record):
    """Start the workers."""

    kind: Literal["attempt"] = "attempt"
    term: int
    number: int
    nodes: list[int]
    """They are those that take part, in the order of their ranks."""
    addresses: list[str]
    secret: str
    checkpoints: list[CheckpointId]
    seconds_between_faults: float | None
    mismatch_step: int
    has_own_strategy: bool = False


class Relayed(Record):
    """It is a message to a worker, or from it."""

    kind: Literal["relayed"] = "relayed"
    rank: int
    event: Annotated[Event, Field(discriminator="kind")]


class Signal(Record):
    kind: Literal["signal"] = "signal"
    rank: int
    number: int


class Vital(Record):
    pid: int
    stat: ProcessStat | None
    exit_code: int | None


class Vitals(Record):
    """Sent several times a second, and so also the node's sign of life."""

    kind: Literal["vitals"] = "vitals"
    workers: dict[int, Vital]
    is_leaving: bool
    wants_answer: bool


class Heard(Record):
    """The answer to those, where a node must tell a frozen chief from a live one."""

    kind: Literal["heard"] = "heard"


Message = Hello | Heard | Prepare | Ready | Attempt | Relayed | Signal | Vitals | Command | Failure


@functools.cache
def message_parser() -> TypeAdapter[Message]:
    return TypeAdapter(Annotated[Message, Field(discriminator="kind")])
