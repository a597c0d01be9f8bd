"""The rows of the tables that `make bench` prints about the gates."""

import collections
import statistics

from benchmarks.nights import simulation, tables, year

TITLES = "Clean nights held", "Stock", "Harmful nights held", "Stock", "All faulty nights held"


def held(outcomes, gate="ours"):
    count = sum(bool(getattr(each, gate)) for each in outcomes)
    return f"{count} of {len(outcomes)}" + (
        f" ({count / len(outcomes):.1%})" if len(outcomes) > 99 else ""
    )


def cells(outcomes):
    clean = [each for each in outcomes if not each.fault]
    harmful = [each for each in outcomes if each.is_harmful]
    faulty = [each for each in outcomes if each.fault]
    return held(clean), held(clean, "stock"), held(harmful), held(harmful, "stock"), held(faulty)


def simulated_rows(folder):
    missed = collections.Counter()
    for title, streams in (("The others", tables.OTHERS), ("Chosen on", tables.CHOSEN_ON)):
        every = []
        for name, stream in streams.items():
            outcomes = [*simulation.simulate(stream, folder / name)]
            every += outcomes
            yield f"{name}, {stream.task}", *cells(outcomes)
        missed.update(each.fault for each in every if each.is_harmful and not each.ours)
        yield f"**{title}**", *cells(every)
    print("Missed:", ", ".join(f"{fault} ({count})" for fault, count in missed.most_common()))


def year_cells(folder):
    pairs = [*year.nights(year.months(), "temp", folder / "year")]
    timed = [(night, peer) for night, peer in pairs if peer and night.status in (0, 3)]
    added = statistics.median(
        (night.in_gates - peer.in_gates) / peer.seconds for night, peer in timed
    )
    counts = (str(sum(night.status == status for night, _ in pairs)) for status in (0, 2, 3))
    seconds = statistics.median(night.seconds for night, _ in timed)
    return str(len(pairs)), *counts, f"{seconds:.0f} s", f"{added:.0%}"
