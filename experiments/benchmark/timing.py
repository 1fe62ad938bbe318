"""Timing a row and its peers, and comparing their answers."""

import dataclasses
import math
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from experiments.benchmark import report
from experiments.benchmark.row import Draw, Row


class Timing(NamedTuple):
    first: float
    seconds: float
    """The median of the later calls, or the first if there were none."""
    megabytes: float
    answer: np.ndarray


def measure(call: Callable, budget: float, once_over: float = math.inf) -> Timing:
    """Call once, then repeat for `budget` seconds unless that first call took over `once_over`."""
    times = []
    while not times or (times[0] <= once_over and sum(times[1:]) < budget):
        answer = None  # The last answer must not count towards the peak memory.
        start = time.perf_counter()
        answer = jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    seconds, megabytes = float(np.median(times[1:] or times)), peak_megabytes()
    answer = np.asarray(answer() if callable(answer) else answer)
    return Timing(times[0], seconds, megabytes, answer)


def peak_megabytes() -> float:
    """The most that this process has held on its accelerator, or else on the host."""
    if statistics := jax.devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"] / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def agrees(ours: np.ndarray, theirs: np.ndarray, row: Row) -> bool:
    if ours.shape != theirs.shape or not np.isfinite(ours).all():
        return False
    allowed = row.rtol * np.abs(ours) + row.floor * np.abs(ours).max() + np.finfo(float).tiny
    return bool((np.abs(ours - theirs) <= allowed).all())


def run(name: str, build: Callable, draw: Draw) -> list[report.Result]:
    """Time each row that `build` yields, and report progress on stderr."""
    draw, results = dataclasses.replace(draw, name=name), []
    for row in build(draw):
        budget = 0.01 if draw.is_quick else 0.1 if row.column else 0.4
        ours = measure(row.ours, 0 if row.is_cold else budget)
        right, wrong = {}, {}
        for label, peer in row.peers.items():
            try:
                if row.is_cold:
                    theirs = in_fresh_process(_first_call, build, draw, label)
                else:
                    theirs = measure(peer.prepare(), budget, once_over=0.5)
            except ModuleNotFoundError as error:
                print(f"{name}: skipping {label}, as {error.name} is missing", file=sys.stderr)
                continue
            expected = ours.answer[:: peer.stride] if peer.stride > 1 else ours.answer
            share = expected.size / ours.answer.size
            times = right if agrees(expected, theirs.answer, row) else wrong
            times[label] = theirs.seconds / share
        title = f"{name}: {row.step}" if row.step else name
        warm, work = None if row.is_cold else ours.seconds, row.work and row.work()
        measured = ours.first, warm, ours.megabytes, work, right, wrong
        results.append(report.Result(title, row.size, row.column, *measured))
        print(report.progress(results[-1]), file=sys.stderr, flush=True)
    return results


def _first_call(build: Callable, draw: Draw, label: str) -> Timing:
    [row] = build(dataclasses.replace(draw))  # A copy starts its random numbers again.
    return measure(row.peers[label].prepare(), 0)


def in_fresh_process(function: Callable, *arguments):
    """The result of a call in float64, with nothing compiled and no memory held beforehand."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _use_float64) as pool:
        return pool.submit(function, *arguments).result()


def _use_float64() -> None:
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
