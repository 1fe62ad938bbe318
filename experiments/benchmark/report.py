"""Running one row, and formatting it."""

import argparse

import jax

from experiments.benchmark.rows import ROWS
from experiments.benchmark.timing import disagreement, duration, measure, peak_megabytes

HEADER = """\
| Work | jaxmdp | First call | Peak memory | Peer | Its time | Ratio | Target |
|---|---|---|---|---|---|---|---|"""


def run_row(index: int, options: argparse.Namespace) -> tuple[list[str], bool]:
    """The row's lines, and whether every peer agreed. It runs in a process of its own."""
    jax.config.update("jax_enable_x64", True)
    row, seconds = ROWS[index], 0.2 if options.quick else 1.5
    contest = row.build(options.seed, 4 if options.quick else 1)
    ours = measure(contest.ours, seconds, cold=contest.cold)
    times = f"{duration(ours.warm)} | {duration(ours.first)}"
    start = f"| {row.name} | {times} | {peak_megabytes():,.0f} MB |"
    lines, agreed = [], True
    for name, prepare in ({} if options.alone else contest.peers).items():
        try:
            theirs = measure(prepare(), seconds, cold=contest.cold)
        except ImportError:
            lines.append(f"{name} | not installed | |")
            continue
        gap, ratio = disagreement(ours.answer, theirs.answer), theirs.warm / ours.warm
        agreed &= gap <= contest.agreement
        verdict = (
            f"{ratio:,.{int(ratio < 20)}f}×"
            if gap <= contest.agreement
            else f"answers differ by {gap:.1e}"
        )
        lines.append(f"{name} | {duration(theirs.warm)} | {verdict} |")
    first, *others = lines or ["| | |"]
    target = "" if options.quick else f"{row.target}×"
    return [f"{start} {first} {target} |", *(f"| | | | | {line} |" for line in others)], agreed
