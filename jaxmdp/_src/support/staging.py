"""Long eager work in short stages, between which Python shows progress and notices Ctrl-C."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree
from tqdm import tqdm

from jaxmdp._src.support.arrays import is_staged, is_traced

LONG_WORK = 2**30
"""The transitions that take several seconds to visit. Less work is not worth running in stages."""
LEAST_STEP_WORK = 2**10
"""However little a step of a loop does, it may take as long as this many transitions."""
_QUIET_SECONDS = 2.0
_STAGE_SECONDS = 0.5
_FASTEST_GROWTH = 4


def progress_bar(description: str, total: int | None = None, unit: str = "step") -> Any:
    """A bar that appears only once the work has taken a while. TQDM_DISABLE=1 hides it."""
    return tqdm(total=total, desc=description, unit=unit, delay=_QUIET_SECONDS, leave=False)


def is_eager(*arguments: PyTree) -> bool:
    """Whether a computation on `arguments` would run now, and so could run in stages."""
    return not (is_traced(arguments) or is_staged() or jax.config.jax_disable_jit)


def in_stages[T](
    advance: Callable[[T, int, int], T],
    state: T,
    *,
    description: str,
    total: int | None = None,
    unit: str = "step",
    first: int = 1,
    most: int = 2**30,
    is_over: Callable[[T], Any] = lambda _: False,
    status: Callable[[T], str] = lambda _: "",
) -> T:
    """Repeat `state = advance(state, done, count)` until `total` steps are done or it `is_over`.

    `advance` takes `count` steps, which it should trace, so that one program serves every stage.
    The `first` count adapts to the clock, up to `most`. Several processes that share a mesh must
    take the same stages, so give them `most=first`. Work that ends in one stage pays for no bar.
    """
    end, adapts = math.inf if total is None else total, first < most
    count = int(min(first, most, end))
    state = advance(state, 0, count)
    if count == end or is_over(state):
        return state
    done = count
    with progress_bar(description, total, unit) as bar:
        while done < end and not is_over(jax.block_until_ready(state)):
            bar.set_postfix_str(status(state), refresh=False)
            bar.update(done - bar.n)
            count, began = int(min(count, most, end - done)), time.perf_counter()
            state = jax.block_until_ready(advance(state, done, count))
            done += count
            count = _next_count(count, time.perf_counter() - began) if adapts else count
    return state


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: PyTree,
    inputs: PyTree = None,
    *,
    length: int,
    reverse: bool = False,
    description: str,
    unit: str = "step",
    is_nested: bool = False,
) -> tuple[Any, Any]:
    """`lax.scan`, which outside any `jit` runs in stages.

    If it `is_nested`, slow steps are called without `jit`, so that their own loops run in stages.
    """
    if not length or not is_eager(carry, inputs):
        return lax.scan(step, carry, inputs, length=length, reverse=reverse)

    def take_step(count: Any, state: tuple) -> tuple:
        time = length - 1 - count if reverse else count
        carry, output = step(state[0], jax.tree.map(lambda leaf: leaf[time], inputs))
        return carry, jax.tree.map(lambda all, one: all.at[time].set(one), state[1], output)

    take_steps = _compiled(lambda state, start, stop: lax.fori_loop(start, stop, take_step, state))

    def advance(state: tuple, done: int, count: int) -> tuple:
        if is_nested and count == 1:
            return take_step(done, state)
        return take_steps(state, jnp.int32(done), jnp.int32(done + count))

    _, one = jax.eval_shape(step, carry, jax.tree.map(lambda leaf: leaf[0], inputs))
    outputs = jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), one)
    state = jax.tree.map(jnp.copy, carry), outputs
    return in_stages(advance, state, description=description, total=length, unit=unit)


def while_loop[T](
    goes_on: Callable[[T], Any], step: Callable[[Any, T], T], description: str
) -> Callable[[Any, T], T]:
    """(given, state) -> `state = step(given, state)` while it `goes_on`; eagerly, in stages."""

    @_compiled
    def take_steps(state: T, given: Any, count: Any) -> T:
        return lax.while_loop(
            lambda pair: goes_on(pair[0]) & (pair[1] > 0),
            lambda pair: (step(given, pair[0]), pair[1] - 1),
            (state, count),
        )[0]

    def run(given: Any, state: T) -> T:
        if not is_eager(given, state):
            return lax.while_loop(goes_on, partial(step, given), state)
        return in_stages(
            lambda state, _, count: take_steps(state, given, jnp.int32(count)),
            jax.tree.map(jnp.copy, state),
            description=description,
            is_over=lambda state: not goes_on(state),
        )

    return run


def _compiled(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`jit` for a closure that updates its first argument in place, and may hold a large model.

    The arrays that it closes over become arguments, which XLA does not spend time folding.
    """
    programs: list[Callable[..., list]] = []

    def call(state: PyTree, *others: PyTree) -> PyTree:
        if not programs:
            jaxpr = jax.make_jaxpr(function)(state, *others)
            run = jax.jit(
                lambda constants, old, rest: jax.core.eval_jaxpr(jaxpr, constants, *old, *rest),
                donate_argnames="old",
            )
            programs.append(partial(run, jax.device_put(jaxpr.consts)))
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(structure, programs[0](leaves, jax.tree.leaves(others)))

    return call


def _next_count(count: int, seconds: float) -> int:
    """By the clock, since a step's cost depends on how fast the chain mixes, not only its size."""
    growth = _STAGE_SECONDS / max(seconds, _STAGE_SECONDS / _FASTEST_GROWTH)
    return max(1, int(count * growth))
