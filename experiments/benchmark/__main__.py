"""Time jaxmdp beside its peers, compare the answers, and print a Markdown table for each group."""

import argparse
import os
import sys

from experiments.benchmark import costs, races, report, survey
from experiments.benchmark.row import Draw
from experiments.benchmark.timing import in_fresh_process, run

DEFAULT = races.GROUPS
DRAWN = DEFAULT | {"first-calls": costs.FIRST_CALLS}
GROUPS = DRAWN | costs.GROUPS | {"survey": survey.ROWS}


def select(patterns: list[str]) -> dict[str, list[str]]:
    """Each group's chosen rows. A pattern is a group, group/text, or text in a default row."""

    def matches(pattern: str, group: str, name: str) -> bool:
        head, _, text = pattern.partition("/")
        if head in (*GROUPS, "all"):
            return head in (group, "all") and text in name
        return group in DEFAULT and pattern in name

    for pattern in patterns:
        if not any(matches(pattern, group, name) for group in GROUPS for name in GROUPS[group]):
            sys.exit(f"No row matches {pattern!r}. The groups are {', '.join(GROUPS)}: see --list.")
    chosen = {
        group: [name for name in rows if any(matches(each, group, name) for each in patterns)]
        for group, rows in GROUPS.items()
    }
    return {group: names for group, names in chosen.items() if names}


def main() -> None:
    groups = f"By default: {', '.join(DEFAULT)}. Only when named: "
    groups += ", ".join(group for group in GROUPS if group not in DEFAULT)
    parser = argparse.ArgumentParser(description=__doc__, epilog=groups)
    parser.add_argument("only", nargs="*", help="a group, group/text, part of a row's name, or all")
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes and the models")
    parser.add_argument("--draws", type=int, help="report the worst of this many (default: 3)")
    parser.add_argument("--quick", action="store_true", help="one draw at tiny sizes, as a check")
    parser.add_argument("--list", action="store_true", help="name the rows, and run none")
    options = parser.parse_args()
    if options.seed < 0 or (options.draws is not None and options.draws < 1):
        parser.error("--seed must be at least 0, and --draws at least 1")
    chosen = select(options.only or (["all"] if options.list else list(DEFAULT)))
    if options.list:
        print(*(f"{group}/{name}" for group in chosen for name in chosen[group]), sep="\n")
        return

    # These pin OpenBLAS to older instructions, which would slow the peers.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    os.environ |= {"TQDM_DISABLE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    machine = in_fresh_process(costs.machine, options.quick)
    print(f"{machine.description}, seed {options.seed}", flush=True)

    failures = []
    for group, names in chosen.items():
        count = (options.draws or (1 if options.quick else 3)) if group in DRAWN else 1
        draws = [Draw(options.seed, i, count, options.quick, group in DRAWN) for i in range(count)]
        worst = []
        for name in names:
            try:
                runs = [in_fresh_process(run, name, GROUPS[group][name], draw) for draw in draws]
            except Exception as error:  # The other rows are still worth having.
                failures.append(f"{group}/{name}: {error!r}")
                print(failures[-1], file=sys.stderr, flush=True)
                continue
            for results in zip(*runs, strict=True):
                worst.append(min(results, key=lambda result: result.merit))
                if worst[-1].is_unconfirmed:
                    failures.append(f"{group}/{worst[-1].name}: no peer gives the same answer")
        print(f"\n## {group}\n\n{report.table(worst, machine.peaks)}", flush=True)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
