"""Which searches `solve` tries. Each is compiled only if those before it were not enough."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxmdp._src.bellman.operator import Bellman
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.control import search_tuning as tuning
from jaxmdp._src.control.optimum import (
    Checkpoint,
    Job,
    Optimum,
    Status,
    find_optimum,
    loose_optimum,
)
from jaxmdp._src.control.ordered_optimum import is_nearly_acyclic, ordered_optimum
from jaxmdp._src.kernels.components import DEPTH_FIRST_FROM
from jaxmdp._src.linear.tuning import SMALL_KERNEL, fewest_for_a_core
from jaxmdp._src.support.batch import Batch
from jaxmdp._src.support.float64 import Memberwise, rarely, run_routine
from jaxmdp._src.support.platform import Platform
from jaxmdp._src.support.reductions import all_of, any_of
from jaxmdp._src.support.types import Flag

type Found = tuple[Optimum, Flag]
"""A result, and whether it will do."""


def optimum_of(job: Job) -> Optimum:
    return run_routine(_in_pieces, job, like=jax.eval_shape(_nothing_found, job)[0])


def _in_pieces(batch: Batch, platform: Platform) -> Optimum:
    """Each core takes some of a batch of small searches. A large one fills the cores by itself."""
    kernel = batch.tree.bellman.kernel
    axes = range(len(batch.sizes) if kernel.size <= SMALL_KERNEL else 0)
    fewest = fewest_for_a_core(kernel.shape[0], tuning.BACKUPS_PER_STEP * kernel.size)
    like = jax.eval_shape(lambda batch: _nothing_found(batch[0])[0], batch)
    return platform.shared_out(_route, like, batch, axes, fewest)


def _route(batch: Batch, platform: Platform) -> Optimum:
    # Or XLA would make a float64 copy of a float32 model for each shape in which it is read.
    batch = lax.optimization_barrier(batch)
    job = batch.tree
    discount, chunk = job.bellman.discount, tuning.searches_together(job.bellman.kernel)
    is_near_one = discount.near_one and not discount.is_traced
    has_order = platform.on_cpu and _suits_order(job.bellman, job.stopping)
    complete = _Attempt(_complete, chunk)
    if platform.may_defer and not is_near_one:
        if has_order:
            batch = replace(batch, tree=job._replace(is_ordered=batch.vmap(_seems_ordered)))
        found = Memberwise(loose_optimum, chunk)(batch, platform)
        if has_order:
            found = _Attempt(ordered_optimum, 1).later(
                batch, platform, found, batch.tree.is_ordered
            )
    elif is_near_one and has_order:
        found = _Attempt(ordered_optimum, 1)(batch, batch.vmap(_nothing_found), platform)
    else:
        return Memberwise(find_optimum, chunk)(batch, platform)
    return complete.later(batch, platform, found)[0]


@dataclass(frozen=True)
class _Attempt:
    search: Callable[[Job], Found]
    chunk: int

    def __call__(self, batch: Batch, so_far: Found, platform: Platform) -> Found:
        """Members that were served keep their results, as they would have alone."""

        def choose(old: Array, new: Array) -> Array:
            is_done = so_far[1]
            return jnp.where(jnp.expand_dims(is_done, range(is_done.ndim, old.ndim)), old, new)

        resumed = replace(batch, tree=batch.tree._replace(start=so_far[0].status.checkpoint))
        found = Memberwise(self.search, self.chunk)(resumed, platform)
        return found if len(batch) == 1 else jax.tree.map(choose, so_far, found)

    def later(
        self, batch: Batch, platform: Platform, so_far: Found, suits: Flag | bool = True
    ) -> Found:
        attempt = partial(platform.deferred, self, so_far, batch, so_far)
        return lax.cond(all_of(so_far[1] | ~jnp.asarray(suits)), lambda: so_far, attempt)


def _complete(job: Job) -> Found:
    return find_optimum(job), jnp.bool_(True)


def _suits_order(bellman: Bellman, stopping: Stopping) -> bool:
    is_plain = stopping.method == "auto" and stopping.max_steps is None and not bellman.is_soft
    return is_plain and bellman.kernel.has_entries and bellman.kernel.shape[0] >= DEPTH_FIRST_FROM


def _seems_ordered(job: Job) -> Flag:
    """Only a model that can end is searched for cycles. Near γ = 1 it is always worth a try."""
    bellman, is_near_one = job.bellman, job.bellman.discount.is_near_one
    is_due = any_of(bellman.terminal | bellman.kernel.absorbing_states()) & ~is_near_one
    if job.start is not None:
        is_due &= job.start.steps == 0
    no = jnp.bool_(False)
    return is_near_one | is_due & rarely(is_due, is_nearly_acyclic, bellman, otherwise=no, chunk=1)


def _nothing_found(job: Job) -> Found:
    bellman, no, zero = job.bellman, jnp.bool_(False), jnp.int32(0)
    start = job.start or Checkpoint.first(bellman.kernel.shape, job.stopping, bellman.is_soft)
    start, table = jax.tree.map(jnp.asarray, start), jnp.zeros(bellman.kernel.shape)
    status = Status(start, zero, jnp.zeros(()), zero, no, no)
    tables = table[:, 0], table, table if bellman.is_soft else None, start.policy, bellman.legal
    return Optimum(*tables, bellman.legal if job.may_doom else None, no, no, status), no
