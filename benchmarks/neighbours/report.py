"""Prints what was measured, and judges it."""

import signal

from benchmarks.neighbours.greedy import SERVED

TIMINGS = [("delays", "Delta delay", 100), ("writes", "A run that writes a file", 250)]  # with the p99 target


def report(alone, beside, greedy):
    """Returns the targets that were missed."""
    _print_phases(alone, beside)
    _print_load(greedy)
    missed = [f"alone, {problem}" for problem in _missed(alone)] + list(_missed(beside))
    return missed + [f"this load never ran: {kind.name}" for kind in greedy.kinds if not greedy.ran(kind)]


def _missed(phase):
    if phase.exit_code is not None or phase.hangs:
        yield f"the server {_fate(phase)}"
    for cause, count in sorted(phase.failures.items(), key=lambda failure: -failure[1]):
        yield f"{count} of the quiet tenant's jobs failed with {cause!r}"
    for field, name, target in TIMINGS:
        if not (seconds := getattr(phase, field)):
            yield f"{name.lower()} could not be measured"
        elif (p99 := _percentile_ms(seconds, 0.99)) >= target:
            yield f"{name.lower()} is {p99:,.0f} ms at p99, and should be under {target} ms"


def _print_phases(*phases):
    def row(name, cell, target=""):
        print(f"| {name} | {' | '.join(map(cell, phases))} | {target} |")

    print("| | Alone | Beside the greedy tenant | Target |\n|---|--:|--:|---|")
    row("Seconds", lambda phase: f"{phase.seconds:.0f}")
    row("Failed runs and uploads", lambda phase: f"{sum(phase.failures.values()):,} of {phase.jobs:,}", "0")
    for field, name, target in TIMINGS:
        row(
            f"{name}, p50 / p99 / max",
            lambda phase, field=field: _spread(getattr(phase, field)),
            f"p99 under {target} ms",
        )
    row("The server's peak memory", lambda phase: f"{phase.peak / 1e6:,.0f} MB")
    row("The server", _fate, "survives")
    row("Least free disk", lambda phase: f"{phase.least_free / 1e6:,.0f} MB")


def _print_load(greedy):
    print("\n| The greedy tenant's load | At once | Served | Refused or cut off |\n|---|--:|--:|---|")
    for name, at_once in [*((kind.name, kind.at_once) for kind in greedy.kinds), ("deletions", "")]:
        outcomes = greedy.outcomes[name]
        others = ", ".join(
            f"{cause}: {count:,}" for cause, count in outcomes.most_common() if cause != SERVED
        )
        print(f"| {name} | {at_once} | {outcomes[SERVED]:,} | {others} |")


def _percentile_ms(seconds, share):
    return 1000 * sorted(seconds)[min(int(len(seconds) * share), len(seconds) - 1)]


def _spread(seconds):
    if not seconds:
        return "none"
    return " / ".join(f"{_percentile_ms(seconds, share):,.0f}" for share in (0.5, 0.99, 1)) + " ms"


def _fate(phase):
    if phase.exit_code is None:
        return "no longer answers" if phase.hangs else "survived"
    how = "was killed" if phase.exit_code == -signal.SIGKILL else f"exited with {phase.exit_code}"
    return f"{how} after {phase.seconds:.0f} s"
