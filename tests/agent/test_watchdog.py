import itertools

import pytest

from tfx_convoy.agent.watchdog import Watchdog
from tfx_convoy.config.options import Recovery
from tfx_convoy.run.events import Heartbeat, PhaseChanged, Progress
from tfx_convoy.system.linux import ProcessStat


def watch(
    phases, seconds, beat=lambda rank, now: {}, busy=lambda rank: True, step_seconds=0.1, ticks=1
):
    """Return the first verdict within `seconds`, as text."""
    clock = itertools.count(step=ticks)
    dog = Watchdog(
        list(range(len(phases))),
        Recovery(hang_timeout_seconds=60, startup_timeout_seconds=600),
        stat=lambda pid: ProcessStat("S", next(clock) if busy(pid) else 0, 0),
    )
    for rank, phase in enumerate(phases):
        dog.observe(rank, PhaseChanged(phase=phase))
    dog.observe(0, Progress(step=1, loss=0, steps=1, seconds=step_seconds))
    for now in range(seconds):
        for rank in range(len(phases)):
            if (fields := beat(rank, now)) is not None:
                quiet = {"exchanges": 0, "batches": 0, "stacks": 0, "in_user_code": False}
                dog.observe(rank, Heartbeat(**quiet | fields))
        if hang := dog.check(1):
            return str(hang)
    return None


def test_the_rank_that_has_not_reached_the_exchange_is_named():
    verdict = watch(["training"] * 3, 70, lambda rank, _: {"exchanges": 8 if rank == 1 else 9})
    assert verdict == "rank 1 hung: no progress for 60 s"


def test_steps_inside_one_long_call_count_as_progress():
    assert watch(["training"] * 2, 5000, lambda _, now: {"exchanges": now // 50}) is None


def test_slow_steps_raise_the_limit():
    assert watch(["training"], 450, step_seconds=50) is None
    assert watch(["training"], 550, step_seconds=50) == "rank 0 hung: no progress for 500 s"


def test_a_rank_stuck_in_evaluation_is_named():
    verdict = watch(["waiting", "evaluating"], 70, lambda rank, _: {"exchanges": 1 - rank})
    assert verdict.startswith("rank 1 hung")


@pytest.mark.parametrize(
    "phases",
    [
        ["building", "building"],
        ["compiling", "compiling"],
        ["packing", "waiting"],
        ["saving", "training"],
        ["exporting", "done"],
    ],
)
def test_hours_of_tracing_saving_or_exporting_are_no_hang(phases):
    assert watch(phases, 10_000) is None
    assert watch(phases, 10_000, lambda _, now: {"in_user_code": True, "stacks": now}) is None


def test_one_line_of_user_code_cannot_take_forever():
    verdict = watch(["exporting", "done"], 700, lambda rank, _: {"in_user_code": rank == 0})
    assert verdict == "rank 0 hung: on one line of the model module for 600 s while exporting"


def test_the_first_step_is_held_to_the_step_limit_once_it_reaches_user_code():
    verdict = watch(["compiling"] * 2, 70, lambda rank, _: {"in_user_code": rank == 1})
    assert verdict.startswith("rank 1 hung")


def test_silence_is_a_freeze_only_without_cpu_time():
    def beat(rank, _):
        return None if rank else {}

    assert watch(["building"] * 2, 100, beat) is None
    assert watch(["building"] * 2, 10, beat, busy=lambda rank: rank == 0).startswith("rank 1 froze")


@pytest.mark.parametrize(
    "phases", [["joining", "joining", "starting"], ["waiting"] * 2 + ["building"]]
)
def test_a_late_peer_is_named(phases):
    assert watch(phases, 590) is None
    assert watch(phases, 610) == "rank 2 did not arrive within the start-up deadline of 600 s"


def test_a_run_fn_hangs_only_when_every_worker_is_idle_on_one_line():
    verdict = watch(["done", "running"], 70)
    assert verdict == "rank 1 hung: idle on one line of the program for 60 s"
    assert watch(["running"] * 2, 5000, lambda rank, now: {"stacks": rank * now // 50}) is None
    assert watch(["running"], 5000, lambda *_: {"in_user_code": True}, ticks=50) is None


def test_an_exchange_in_the_first_step_must_end():
    def entered(*ranks):
        return lambda rank, _: {"exchanges": int(rank in ranks)}

    verdict = watch(["compiling"] * 2, 70, entered(0, 1))
    assert verdict.startswith("ranks 0, 1 hung: an exchange has not ended for 60 s while compiling")
    assert watch(["compiling"] * 2, 70, entered(0)).startswith("rank 1 hung")
    assert watch(["compiling"] * 2, 10_000, entered(0), ticks=50) is None  # Rank 1 still compiles.
    assert watch(["compiling"] * 2, 590, entered(0, 1), ticks=50) is None
    assert "for 600 s" in watch(["compiling"] * 2, 610, entered(0, 1), ticks=50)  # as NCCL spins


def test_input_that_is_being_read_is_no_hang():
    assert watch(["training"], 10_000, lambda *_: {"is_input_busy": True}) is None
    in_generator = {"is_input_busy": True, "in_user_code": True}
    assert (
        watch(["training"], 10_000, lambda _, now: in_generator | {"batches": now // 500}) is None
    )
    assert "the data gave no batch for 600 s" in watch(["training"], 610, lambda *_: in_generator)


def test_an_exchange_before_the_first_step_must_end_too():
    def waiting(*ranks):
        return lambda rank, _: {"exchanges": 3, "in_exchange": rank in ranks}

    assert watch(["restoring"] * 2, 10_000, waiting(1)) is None
    assert "not ended for 600 s while building" in watch(["building"] * 2, 610, waiting(0, 1))


def test_a_rank_that_freezes_just_before_the_step_limit_is_named_as_frozen():
    def beat(rank, now):
        return None if rank and now > 56 else {}

    verdict = watch(["training"] * 2, 70, beat, busy=lambda rank: rank == 0)
    assert verdict.startswith("rank 1 froze")
