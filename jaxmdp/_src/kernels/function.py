"""Transitions that are computed when needed, a block of states at a time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree, Shaped

from jaxmdp._src.kernels.categorical import Categorical
from jaxmdp._src.kernels.enumerated import Enumerated
from jaxmdp._src.kernels.kernel import Reduction, Sampler, Term
from jaxmdp._src.kernels.storage import Storage
from jaxmdp._src.kernels.table import Table
from jaxmdp._src.support.arrays import cast_floats, is_integer, take
from jaxmdp._src.support.batch import map_chunks
from jaxmdp._src.support.derivatives import is_zero, sparse_jvp
from jaxmdp._src.support.probabilities import clip_rounding
from jaxmdp._src.support.types import (
    ActionMask,
    Actions,
    Matrix,
    PerAction,
    PerState,
    pytree,
    static,
)

type Step = Callable[[PyTree, Array, Array, Array], tuple[Any, Any, Any]]
"""(params, state, action, outcome) -> next state, probability, reward."""

_BLOCK_ENTRIES = 2**18


@pytree
class Function(Enumerated, Storage):
    params: PyTree
    actions: Int[Array, "S 1"] | None
    """The one action kept in each state, or None for all of them."""
    totals: PerAction | None
    """What each row is divided by, and 0 where it stays put. None until it is settled."""
    step: Step = static()
    sizes: tuple[int, int, int] = static()
    """The numbers of states, actions and outcomes."""
    dtype: np.dtype = static()
    """The float in which `step` runs, so that it picks the same successors in a float64 routine."""
    states: Int[Array, "N"] | None = None
    """The state of each row, if this is only a block of a model."""
    live: PerAction | None = None
    """0 for the masked and terminal rows of the whole model. `step` is not differentiated there."""

    @property
    def shape(self) -> tuple[int, int]:
        num_rows = self.sizes[0] if self.states is None else self.states.shape[-1]
        return num_rows, self.sizes[1] if self.actions is None else 1

    @property
    def width(self) -> int:
        return self.sizes[2]

    def outcomes(
        self, states: Int[Array, "N"], actions: Int[Array, "N A"]
    ) -> tuple[Table, Float[Array, "N A K"]]:
        """The raw probabilities and the rewards of every outcome of these states and actions."""

        live = None if self.live is None else self.live[states[:, None], actions] > 0
        indices = states, actions, jnp.arange(self.width, dtype=jnp.int32)
        step = partial(_checked_call, self.step, self.dtype)
        params = cast_floats(self.params, self.dtype)
        next_states, probabilities, rewards = _every_outcome(step, params, live, *indices)
        probabilities = clip_rounding(probabilities.astype(float), self.width)
        return Table(next_states, probabilities), rewards.astype(float)

    def describe(self) -> str:
        return f"function of width {self.width}"

    def tabulate(self, rows: Int[Array, "N"]) -> tuple[Table, Float[Array, "N A K"]]:
        """Some of the rows as a table, and their rewards."""
        states = rows if self.states is None else take(self.states, rows)
        if self.actions is None:
            every_action = jnp.arange(self.sizes[1], dtype=jnp.int32)
            actions = jnp.broadcast_to(every_action, (len(rows), self.sizes[1]))
        else:
            actions = take(self.actions, rows)
        table, rewards = self.outcomes(states, actions)
        if self.totals is None:
            return table, rewards
        totals = take(self.totals, rows)
        return table.settle_block(totals, totals > 0, states, self.sizes[0]), rewards

    def block(self, states: Int[Array, "N"]) -> "Function":
        actions, totals = jax.tree.map(lambda rows: take(rows, states), (self.actions, self.totals))
        return replace(self, states=states, actions=actions, totals=totals)

    def fold(
        self, term: Term, there: Shaped[Array, "S"], here: Shaped[Array, "S #A"], how: Reduction
    ) -> Shaped[Array, "S A"]:
        return self._map(
            lambda rows: self.tabulate(rows)[0].fold(term, there, take(here, rows), how)
        )

    def spread(self, term: Term, here: PerAction, onto: PerState) -> PerState:
        num_states = self.shape[0]
        size = min(self._block_states, num_states)

        @jax.checkpoint
        def add_block(totals: PerState, start: Array) -> tuple[PerState, None]:
            states = start + jnp.arange(size, dtype=jnp.int32)
            inside = (states < num_states)[:, None, None]
            states = jnp.minimum(states, num_states - 1)
            return self.tabulate(states)[0].spread(
                lambda p, mass: jnp.where(inside, term(p, mass), 0), take(here, states), totals
            ), None

        starts = jnp.arange(0, num_states, size, dtype=jnp.int32)
        return lax.scan(add_block, onto, starts)[0]

    def select(self, actions: Actions) -> "Function":
        assert self.totals is not None
        chosen = actions[:, None].astype(jnp.int32)
        return replace(self, actions=chosen, totals=jnp.take_along_axis(self.totals, chosen, 1))

    def merge(self, weights: PerAction) -> "Function":
        num_states, num_actions, num_outcomes = self.sizes
        sizes = num_states, 1, num_actions * num_outcomes
        totals = jnp.ones((num_states, 1), weights.dtype)
        return Function((self, weights), None, totals, _merged_step, sizes, self.dtype)

    def mix(self, weights: PerAction) -> Matrix:
        def rows(states: Array) -> Array:
            table = self.tabulate(states)[0]
            matrix = jnp.zeros((len(states), self.sizes[0]), weights.dtype)
            terms = take(weights, states)[..., None] * table.probabilities
            return matrix.at[jnp.arange(len(states))[:, None, None], table.next_states].add(terms)

        return self._map(rows)

    @jax.jit
    def audit(self) -> tuple[PerAction, ActionMask]:
        return self._map(lambda states: self.tabulate(states)[0].audit(self.sizes[0]))

    def row(self, state: int, action: int) -> tuple[np.ndarray, np.ndarray]:
        return self.tabulate(jnp.array([state], jnp.int32))[0].row(0, action)

    def settle(self, totals: PerAction, keep: ActionMask) -> "Function":
        totals = jnp.where(keep, totals, 0)
        if self.totals is not None:
            totals = totals * self.totals
        return replace(self, totals=totals)

    @jax.jit
    def mean_reward(self, payoffs: Any) -> PerAction:
        def means(states: Array) -> PerAction:
            table, rewards = self.tabulate(states)
            return table.mean_reward((rewards, None))

        return self._map(means)

    def sampler(self, payoffs: Any) -> Sampler:
        def sample(bits: Array, states: Array, actions: Array) -> tuple[Array, Array | None]:
            assert self.totals is not None
            table, rewards = self.outcomes(states, actions[:, None])
            totals = self.totals[states, actions][:, None]
            table = table.settle_block(totals, totals > 0, states, self.sizes[0])
            lanes = jnp.arange(len(states), dtype=jnp.int32)
            drawn = Categorical.of_rows(table.probabilities[:, 0]).draw(bits, lanes)
            paid = None if payoffs is None else rewards[lanes, 0, drawn]
            return table.next_states[lanes, 0, drawn], paid

        return sample

    @property
    def _block_states(self) -> int:
        return max(1, _BLOCK_ENTRIES // (self.shape[1] * self.width))

    def _map(self, function: Callable[[Array], PyTree]) -> PyTree:
        # Reverse mode computes each block again rather than store them all.
        return map_chunks(jax.checkpoint(function), self.shape[0], self._block_states)


def _checked_call(step: Step, dtype: np.dtype, params: PyTree, *indices: Array) -> tuple:
    with jax.enable_x64(dtype == np.float64):
        results = tuple(map(jnp.asarray, step(params, *indices)))
    if len(results) != 3 or any(result.shape for result in results):
        raise ValueError("step must return three scalars: next state, probability, reward.")
    if not is_integer(results[0]):
        raise TypeError(f"step must return an integer next state, not {results[0].dtype}.")
    return results[0], results[1].astype(dtype), results[2].astype(dtype)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _every_outcome(step: Step, params: PyTree, live: Array | None, *indices: Array) -> tuple:
    """`step` at states (N,), actions (N, A) and outcomes (K,)."""
    every = jax.vmap(partial(step, params), (None, None, 0))
    return jax.vmap(jax.vmap(every, (None, 0, None)), (0, 0, None))(*indices)


@partial(_every_outcome.defjvp, symbolic_zeros=True)
def _every_outcome_jvp(step: Step, primals: tuple, tangents: tuple) -> tuple:
    """Differentiate a stand-in for each outcome that is ignored.

    Reverse mode multiplies the slope there, which may be NaN, by 0 and adds it to the gradient.
    """
    params, live, states, actions, outcomes = primals
    results = next_states, probabilities, rewards = _every_outcome(step, *primals)
    counts = jnp.isfinite(probabilities) & jnp.isfinite(rewards)
    counts &= True if live is None else live[..., None]
    grid = jnp.broadcast_arrays(states[:, None, None], actions[..., None], outcomes[None, None])
    indices = [jnp.where(counts, index, index.ravel()[counts.argmax()]).ravel() for index in grid]
    leaves, structure = jax.tree.flatten(params)

    def at_stand_ins(leaves: list[Array]) -> tuple[Array, ...]:
        leaves = [jnp.where(counts.any(), leaf, lax.stop_gradient(leaf)) for leaf in leaves]
        return jax.vmap(partial(step, jax.tree.unflatten(structure, leaves)))(*indices)[1:]

    slopes = sparse_jvp(at_stand_ins, leaves, jax.tree.leaves(tangents[0], is_zero))
    slopes = [jnp.where(counts, slope.reshape(counts.shape), 0) for slope in slopes]
    return results, (np.zeros(next_states.shape, jax.dtypes.float0), *slopes)


def _merged_step(params: tuple[Function, PerAction], state: Array, _: Array, pair: Array) -> tuple:
    """The step of a merged kernel, whose outcomes are the pairs of an action and its outcome."""
    kernel, weights = params
    assert kernel.totals is not None
    action, outcome = jnp.divmod(pair, kernel.width)
    next_state, probability, _ = kernel.step(kernel.params, state, action, outcome)
    total = kernel.totals[state, action]
    moves = total > 0
    probability = jnp.where(moves, probability / jnp.where(moves, total, 1), outcome == 0)
    return jnp.where(moves, next_state, state), weights[state, action] * probability, 0.0
