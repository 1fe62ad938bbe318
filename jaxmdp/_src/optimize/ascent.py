"""The loop of `optimize_policy`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxmdp._src.linear import tuning
from jaxmdp._src.optimize.landscape import Landscape, Point, Solved
from jaxmdp._src.optimize.optimizers import Position
from jaxmdp._src.support.checks import check_fits, has_failed, poison
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.pieces import in_pieces
from jaxmdp._src.support.staging import in_stages, is_eager
from jaxmdp._src.support.types import Count, Flag, PerAction, pytree

_LONGEST_STAGE = 256
_STAGE_WORK = 2**29
"""The most steps times transitions in a stage, which keeps its padded records small."""


class Trace(NamedTuple):
    """What each step saw before it moved. Time is the first axis."""

    history: Float[Array, "*T"]
    records: PyTree


class _WarmStart(NamedTuple):
    """The solves of the last two steps, from which the next ones start."""

    last: Solved
    before: Solved

    def predict(self) -> Solved:
        """By linear extrapolation."""
        return jax.tree.map(lambda last, before: 2 * last - before, *self)


Carry = tuple[Position, _WarmStart]
"""All that one step hands to the next, so a run is the same wherever it pauses."""


@pytree
class Ascent:
    landscape: Landscape
    record: Callable[[PerAction], PyTree] | None
    move: Callable[..., Position]
    """`optimizers.move`, bound to an optimiser."""

    def run(self, position: Position, steps: int) -> tuple[Position, Trace]:
        """Take all the steps: in one loop under a transform, and in stages otherwise."""
        for leaf in jax.tree.leaves(self.record and jax.eval_shape(Ascent._example_record, self)):
            check_fits("The records", (steps, *leaf.shape), leaf.dtype.itemsize, "Record less.")
        if not is_eager(self, position):
            return self._all_at_once(position, steps)
        work = self.landscape.mdp.kernel.size * (self.landscape.horizon or 1)
        length = int(np.clip(_STAGE_WORK // work, 1, _LONGEST_STAGE))
        traces: list[Trace] = []

        def advance(carry: Carry, _: int, count: int) -> Carry:
            carry, trace = self._stage(carry, length, count)
            traces.append(jax.tree.map(lambda leaf: np.asarray(leaf)[:count].copy(), trace))
            return carry

        position, _ = in_stages(
            advance,
            self._first_carry(position),
            description="optimize_policy",
            total=steps,
            most=length,
            is_over=lambda _: has_failed(traces[-1].history),
            status=lambda _: f"objective {traces[-1].history[-1]:.6g}",
        )
        return position, jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts), *traces))

    @entry_point(static_argnames="steps")
    def _all_at_once(self, position: Position, steps: int) -> tuple[Position, Trace]:
        def run(self: Ascent, position: Position) -> tuple[Position, Trace]:
            (position, _), trace = lax.scan(
                lambda carry, _: self._step(carry), self._first_carry(position), length=steps
            )
            return position, trace

        kernel = self.landscape.mdp.kernel
        if kernel.size > tuning.SMALL_KERNEL:
            return run(self, position)
        fewest = tuning.fewest_for_a_core(kernel.shape[0], steps * kernel.size)
        most = max(2 * fewest, tuning.CACHE_ENTRIES // kernel.size)
        return in_pieces(run, self, position, fewest=fewest, most=most)

    def _first_carry(self, position: Position) -> Carry:
        zeros = jnp.zeros(self.landscape.mdp.num_states)
        nothing = Solved(zeros, zeros, jnp.zeros(()))
        return position, _WarmStart(nothing, nothing)

    @entry_point(static_argnames="length")
    def _stage(self, carry: Carry, length: int, count: Count) -> tuple[Carry, Trace]:
        """`count` steps, in a trace padded to `length`, so that one program serves any run."""
        blank = Trace(
            jnp.zeros(()), optax.tree.zeros_like(jax.eval_shape(Ascent._example_record, self))
        )

        def step_or_rest(carry: Carry, index: Count) -> tuple[Carry, Trace]:
            return lax.cond(index < count, self._step, lambda same: (same, blank), carry)

        return lax.scan(step_or_rest, carry, jnp.arange(length))

    def _example_record(self) -> PyTree:
        return self._record(jnp.zeros(self.landscape.policy_shape))

    def _step(self, carry: Carry) -> tuple[Carry, Trace]:
        position, warm_start = carry
        point = self.landscape.at(position.params, warm_start.predict())
        moved = self.move(self.landscape, position, point.value, point.gradient, point.direction)
        # L-BFGS divides by changes in the gradient, which underflow at an optimum.
        has_arrived = ~_is_finite(moved.params) & _is_flat(point)
        params, state = optax.tree.where(has_arrived, position, moved)
        params = poison(params, _is_finite((point.value, point.gradient)))
        carry = Position(params, state), _WarmStart(point.solved, warm_start.last)
        return carry, Trace(point.value, self._record(point.policy))

    def _record(self, policy: PerAction) -> PyTree:
        return None if self.record is None else self.record(policy)


def _is_finite(tree: PyTree) -> Flag:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _is_flat(point: Point) -> Flag:
    """Whether the gradient is below the objective's rounding, or too small to be squared."""
    limits = jnp.finfo(point.value.dtype)
    rounding = jnp.maximum(limits.eps * jnp.abs(point.value), (limits.tiny / limits.eps) ** 0.5)
    return optax.tree.norm(point.gradient, ord="inf") <= rounding
