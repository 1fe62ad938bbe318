"""Time every row beside its peers, check that the answers agree, and print a Markdown table."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import jax

from experiments.benchmark.report import HEADER, run_row
from experiments.benchmark.rows import ROWS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the rows whose names contain any of these")
    parser.add_argument(
        "--quick", action="store_true", help="smaller sizes, where no target applies"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--alone", action="store_true", help="time jaxmdp without its peers")
    options = parser.parse_args()
    chosen = [
        i for i, row in enumerate(ROWS) if any(part in row.name for part in options.only or [""])
    ]
    if not chosen:
        parser.error(f"no row's name contains any of {options.only}")
    # These pin OpenBLAS to older instructions, which would slow the peers.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    os.environ["TQDM_DISABLE"] = "1"

    print(f"jax {jax.__version__}, float64, seed {options.seed}\n\n{HEADER}", flush=True)
    all_agreed, context = True, multiprocessing.get_context("spawn")
    for index in chosen:
        with ProcessPoolExecutor(1, context) as pool:
            lines, agreed = pool.submit(run_row, index, options).result()
        print(*lines, sep="\n", flush=True)
        all_agreed &= agreed
    sys.exit(0 if all_agreed else "Some answers differ from a peer's.")


if __name__ == "__main__":
    main()
