"""Timing engines in turns, so that a drift in the machine's speed hits all alike."""

import statistics

from benchmarks.report import progress, threads_label
from tensorkiln.tools.contest import race
from tensorkiln.tools.timing import time_calls


def in_this_process(calls, options, at_least=3):
    """The median seconds of each call, by its name."""
    samples = {name: [] for name in calls}
    for _ in range(options.rounds):
        for name, call in calls.items():
            samples[name] += time_calls(call, options.seconds / options.rounds, at_least)
    return {name: statistics.median(times) for name, times in samples.items()}


def in_own_processes(names, setup, inputs, options, workload=None):
    """A row of results, and the entrants by name. The first is tensorkiln."""
    progress(f"{setup.model.stem}, {threads_label(setup.threads)}")
    turns = {"seconds": options.seconds, "rounds": options.rounds, "workload": workload}
    entrants = race(list(names), setup, inputs, **turns)
    medians = {name: statistics.median(e.seconds) for name, e in entrants.items() if e.seconds}
    ours, *peers = names
    row = {"model": setup.model.stem, "threads": setup.threads, "seconds": medians}
    row["problem"] = entrants[ours].failure
    row["notes"] = [
        f"{n} cannot run it: {entrants[n].failure[:160]}" for n in peers if n not in medians
    ]
    if ours in medians and len(medians) > 1:
        row["ratio"] = min(medians[name] for name in peers if name in medians) / medians[ours]
    return row, entrants
