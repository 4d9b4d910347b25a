"""One run of each model, on each engine."""

from benchmarks import turns
from benchmarks.report import print_race, threads_label
from tensorkiln.backends.cpu.system import physical_cores
from tensorkiln.tools.compare import compare
from tensorkiln.tools.engines import PEERS, Setup

ENGINES = ("tensorkiln", *PEERS)
FIGURES = {
    "Ratio": ("ratio", "{:.2f}x"),
    "Of peak": ("share_of_peak", "{:.0%}"),
    "Error": ("error", "{:.0e}"),
}
BF16_TOLERANCE = 0.1


def contest(case, setup, options, workload=None):
    """A row of results. The first peer that can run the model gives the expected answer."""
    row, entrants = turns.in_own_processes(ENGINES, setup, case.inputs, options, workload)
    ours, peers = entrants["tensorkiln"], [name for name in PEERS if name in row["seconds"]]
    row["flops"] = ours.flops
    if peers and not ours.failure:
        expected = entrants[peers[0]].outputs
        tolerance = BF16_TOLERANCE if setup.precision == "bf16" else case.tolerance
        row["error"], row["problem"] = compare(ours.outputs, expected, tolerance)
        for name in peers[1:]:
            if problem := compare(entrants[name].outputs, expected, case.tolerance).problem:
                row["notes"].append(f"{name} disagrees with {peers[0]}: {problem}")
                # Where the peers differ, either may be the one that is right.
                other = compare(ours.outputs, entrants[name].outputs, tolerance)
                if row["problem"] and not other.problem:
                    row["notes"].append(f"tensorkiln agrees with {name}, to {other.error:.0e}")
                    row["problem"] = None
    return row


def measure(title, cases, options, peak):
    results = []
    for threads in options.threads:
        rows = []
        for case in cases:
            shapes = {name: x.shape for name, x in case.inputs.items() if options.fixed_shapes}
            setup = Setup(case.path, threads, shapes, options.precision, case.plugins)
            rows.append(row := contest(case, setup, options))
            if seconds := row["seconds"].get("tensorkiln"):
                row["share_of_peak"] = (
                    row["flops"] / seconds / peak / min(threads, physical_cores())
                )
        print_race(f"{title}, {threads_label(threads)}", ENGINES, rows, FIGURES)
        results += rows
    return results
