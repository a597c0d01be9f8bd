"""What agents and workers tell each other."""

import contextlib
import functools
import select
import socket
import ssl
import threading
from typing import Annotated, Generic, Literal, Self, TypedDict, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from tfx_convoy.config.placement import Placement
from tfx_convoy.config.spec import JobSpec
from tfx_convoy.documents import Record
from tfx_convoy.errors import (
    ConvoyError,
    LastingStorageError,
    MismatchError,
    StorageError,
    error_named,
)
from tfx_convoy.run.rundir import CheckpointId, Metrics

HEARTBEAT_SECONDS = 0.25
_LONGEST_LINE = 256 << 20

MessageT = TypeVar("MessageT", bound=Record)

Phase = Literal[
    "starting",
    "joining",
    "building",
    "waiting",
    "packing",
    "restoring",
    "compiling",
    "training",
    "running",
    "saving",
    "evaluating",
    "callbacks",
    "exporting",
    "done",
]


class LoggedEvent(TypedDict, total=False):
    """It is a line of the event log. Its kind decides which fields it has besides the time."""

    kind: str
    time: float
    step: int
    steps: int
    seconds: float
    batch_size: int | None
    loss: float | None
    metrics: dict[str, float | None]
    cause: str


class Assignment(Record):
    kind: Literal["assignment"] = "assignment"
    job: JobSpec
    rank: int
    addresses: list[str]
    secret: str = ""
    """The workers of this attempt know each other by it."""
    term: int
    attempt: int
    checkpoints: list[CheckpointId]
    """They are the candidates to resume from, oldest first; the same list for every rank."""
    local_folder: str
    """Logs and summaries go here: to the run directory, or to a stand-in that is uploaded."""
    scratch_folder: str
    meeting_folder: str
    """It holds this attempt's pipes and sockets between workers."""
    private_network: bool
    seconds_between_faults: float | None
    """It is the mean so far, if there have been any."""
    has_external_ranks: bool = False
    """The other ranks were started by the user's mpirun or srun, and have no agent."""
    absent_workers: int = 0
    """These were asked for, but `job` leaves them out since their nodes are missing."""
    memory: list[int] = Field(default_factory=list)
    """They open two files in the agent's memory, in which the state outlives a worker."""
    mismatch_step: int = 0
    """It is the last at which the workers' states were found to differ."""
    has_own_strategy: bool = False
    """It tells whether the program has turned out to distribute itself."""

    @property
    def neighbours(self) -> range:
        """Return the ranks of this worker's agent."""
        return self.job.ranks_of(self.rank // len(self.job.ranks_of(0)))


class Command(Record):
    kind: Literal["stop", "leave"]


class Heartbeat(Record):
    kind: Literal["heartbeat"] = "heartbeat"
    exchanges: int
    """Collective operations entered. In a stall, the rank with the fewest holds up the rest."""
    batches: int
    """It counts batches evaluated and elements read, neither of which needs an exchange."""
    stacks: int
    """It is a hash of where the threads are."""
    in_user_code: bool
    in_exchange: bool = False
    """It tells whether it is in one between two steps."""
    is_input_busy: bool = False
    """It waits for a batch, and the threads that make it have run since the last heartbeat."""


class PhaseChanged(Record):
    kind: Literal["phase"] = "phase"
    phase: Phase


class Placed(Record):
    kind: Literal["placed"] = "placed"
    placement: Placement


class Packed(Record):
    kind: Literal["packed"] = "packed"
    file: str
    records: int


class Restored(Record):
    kind: Literal["restored"] = "restored"
    step: int
    last_step: int | None
    kept: list[CheckpointId]


class Progress(Record):
    kind: Literal["progress"] = "progress"
    step: int
    loss: float | None
    steps: int
    seconds: float
    batch_size: float | None = None
    """These two are for a program, which tells them only as it goes. This is the steps' mean."""
    last_step: int | None = None


class OwnLoop(Record):
    """The program trains other than through a `fit` that the run drives."""

    kind: Literal["own-loop"] = "own-loop"


class StepSeconds(Record):
    """One worker's time in steps. The exchange includes waiting for slower workers."""

    input: float = 0
    compute: float = 0
    exchange: float = 0

    @property
    def total(self) -> float:
        return self.input + self.compute + self.exchange


class Timed(Record):
    kind: Literal["timed"] = "timed"
    spent: StepSeconds


class Saved(Record):
    kind: Literal["saved"] = "saved"
    step: int
    kept: list[CheckpointId]
    stall_seconds: float
    write_seconds: float


class SetAside(Record):
    """The stored states are another fit's, so the steps that led to them are trained again."""

    kind: Literal["set-aside"] = "set-aside"


class Agreed(Record):
    """All workers hold this state."""

    kind: Literal["agreed"] = "agreed"
    step: int
    digest: str


class Evaluated(Record):
    kind: Literal["evaluated"] = "evaluated"
    step: int
    metrics: Metrics


class Measured(Record):
    kind: Literal["measured"] = "measured"
    step: int
    metrics: Metrics
    """They are those of training, in the epoch so far."""


class Notice(Record):
    kind: Literal["notice"] = "notice"
    text: str


class Preempted(Record):
    kind: Literal["preempted"] = "preempted"
    was_told: bool = False
    """It has stopped with its peers, which is news only if one of them has no agent."""


class Failure(Record):
    kind: Literal["failure"] = "failure"
    message: str
    error: str = ConvoyError.__name__
    restartable: bool = True
    collateral: bool = False
    """Another worker's failure has caused it, and that one's report says more."""
    one_retry: bool = False
    """May be a mistake or bad luck. The same failure again shows which."""
    mismatch_step: int | None = None
    is_planned: bool = False
    """It is no fault, but a program's request to be run from its top."""
    needs_own_strategy: bool = False
    """The program asks for that since it distributes itself."""

    @classmethod
    def of(cls, error: ConvoyError) -> Self:
        if isinstance(error, MismatchError):
            return cls(message=str(error), mismatch_step=error.step)
        passing = isinstance(error, StorageError) and not isinstance(error, LastingStorageError)
        return cls(message=str(error), error=type(error).__name__, restartable=passing)

    def as_error(self) -> ConvoyError:
        return error_named(self.error, self.message)


Event = (
    Assignment
    | Command
    | Heartbeat
    | PhaseChanged
    | Placed
    | Packed
    | Restored
    | Progress
    | OwnLoop
    | Timed
    | Saved
    | SetAside
    | Agreed
    | Evaluated
    | Measured
    | Notice
    | Preempted
    | Failure
)


@functools.cache
def event_parser() -> TypeAdapter[Event]:
    return TypeAdapter(Annotated[Event, Field(discriminator="kind")])


class Channel(Generic[MessageT]):
    """Messages as lines of JSON over a socket."""

    def __init__(self, connection: socket.socket, parser: TypeAdapter[MessageT]) -> None:
        self.connection = connection
        self.is_open = True
        self._parser = parser
        self._unfinished = bytearray()
        self._sending = threading.Lock()

    def send(self, message: MessageT) -> None:
        """Safe from any thread. A dead peer is noticed by `receive`, not here."""
        with self._sending:
            try:
                self.connection.sendall(message.model_dump_json().encode() + b"\n")
            except OSError:
                with contextlib.suppress(OSError):  # Half a line would spoil the next.
                    self.connection.shutdown(socket.SHUT_WR)

    def receive(self) -> list[MessageT]:
        """Wait for data and return the messages that it completes. Nonsense closes the channel."""
        with contextlib.suppress(OSError, ValidationError):
            try:
                data = self.connection.recv(1 << 20)
            except ssl.SSLWantReadError:  # The rest of an encrypted record is on its way.
                return []
            self._unfinished += data
            *lines, self._unfinished = (
                self._unfinished.split(b"\n") if b"\n" in data else [self._unfinished]
            )
            if data and len(self._unfinished) < _LONGEST_LINE:
                return [self._parser.validate_json(line) for line in lines]
        self.close()
        return []

    def drain(self) -> list[MessageT]:
        """Return all that has arrived, without waiting."""
        messages = []
        while self.is_open and select.select([self.connection], [], [], 0)[0]:
            timeout = self.connection.gettimeout()
            self.connection.setblocking(False)
            messages += self.receive()
            if self.is_open:
                self.connection.settimeout(timeout)
        return messages

    def close(self) -> None:
        self.is_open = False
        self.connection.close()
