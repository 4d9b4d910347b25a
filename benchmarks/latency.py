"""One run of each model, on each engine."""

import statistics

from benchmarks.report import print_table, progress, threads_label
from tensorkiln.backends.cpu.system import physical_cores
from tensorkiln.tools.compare import compare
from tensorkiln.tools.contest import race
from tensorkiln.tools.engines import PEERS, Setup

ENGINES = ("tensorkiln", *PEERS)

BF16_TOLERANCE = 0.1


def contest(case, setup, options, workload=None):
    """A row of results. The first peer that can run the model gives the expected answer."""
    progress(f"{case.name}, {threads_label(setup.threads)}")
    turns = {"seconds": options.seconds, "rounds": options.rounds, "workload": workload}
    entrants = race(list(ENGINES), setup, case.inputs, **turns)
    medians = {name: statistics.median(e.seconds) for name, e in entrants.items() if e.seconds}
    ours, peers = entrants["tensorkiln"], [name for name in PEERS if name in medians]
    row = {"model": case.name, "threads": setup.threads, "seconds": medians, "flops": ours.flops}
    row["problem"] = ours.failure
    row["notes"] = [
        f"{n} cannot run it: {entrants[n].failure[:160]}" for n in PEERS if n not in peers
    ]
    if peers and not ours.failure:
        expected = entrants[peers[0]].outputs
        tolerance = BF16_TOLERANCE if setup.precision == "bf16" else case.tolerance
        row["error"], row["problem"] = compare(ours.outputs, expected, tolerance)
        row["ratio"] = min(medians[name] for name in peers) / medians["tensorkiln"]
        for name in peers[1:]:
            if problem := compare(entrants[name].outputs, expected, case.tolerance).problem:
                row["notes"].append(f"{name} disagrees with {peers[0]}: {problem}")
                # Where the peers differ, either may be the one that is right.
                other = compare(ours.outputs, entrants[name].outputs, tolerance)
                if row["problem"] and not other.problem:
                    row["notes"].append(f"tensorkiln agrees with {name}, to {other.error:.0e}")
                    row["problem"] = None
    return row


def notes_of(rows):
    notes = [f"- {row['model']}: {note}" for row in rows for note in row["notes"]]
    notes += [f"- {row['model']}: FAILED: {row['problem']}" for row in rows if row["problem"]]
    return list(dict.fromkeys(notes))


def cell(row, key, style):
    return style.format(row[key]) if key in row else "-"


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
        print_rows(f"{title}, {threads_label(threads)}", rows)
        results += rows
    return results


def print_rows(title, rows):
    table = [["Model", *(f"{name} ms" for name in ENGINES), "Ratio", "Of peak", "Error"]]
    for row in rows:
        times = {name: seconds * 1e3 for name, seconds in row["seconds"].items()}
        figures = [("ratio", "{:.2f}x"), ("share_of_peak", "{:.0%}"), ("error", "{:.0e}")]
        cells = [cell(times, name, "{:.4g}") for name in ENGINES]
        table.append([row["model"], *cells, *(cell(row, *figure) for figure in figures)])
    notes = notes_of(rows)
    if ratios := {row["model"]: row["ratio"] for row in rows if "ratio" in row}:
        mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        summary = f"Against the faster peer, over {len(ratios)} of {len(rows)} models:"
        notes.insert(
            0, f"{summary} geometric mean {mean:.2f}x, worst {ratios[worst]:.2f}x ({worst})."
        )
    print_table(title, table, notes)
