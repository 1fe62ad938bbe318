"""The stationary distribution by power iteration, with a proof for each entry. It runs in float64.

A small residual alone proves nothing, as two parts of a chain may exchange too rarely to show in
it. So the chain must also reach one state from everywhere, within k steps and with a chance of at
least δ (Doeblin's condition). It then has one recurrent class, and forgets a residual at the rate
δ / k. An entry μ(s) is thus off by at most (k / δ) (2 − ln μ(s)) times its residual.
"""

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.kernels import Chain
from jaxmdp._src.linear.accuracy import ENTRY_TOLERANCE, ROUNDING, TOLERANCE
from jaxmdp._src.support.arrays import dot
from jaxmdp._src.support.reductions import all_of, min_of
from jaxmdp._src.support.types import Count, Flag, PerState, Scalar, StateMask

_STRIDE = 16
"""The products between two checks."""
_MOST_STEPS_TO_REACH, MOST_STEPS = 1024, 16384
_SHORT_MEMORY = 1e4
"""A k / δ this small leaves the proof a hundred times the rounding of a residual."""
_UNDERFLOW = 1e-300
_ALIGNED = 0.9999
"""The squared cosine from which two changes are taken to come from one slow mode."""


def power_iteration(chain: Chain, budget: int = MOST_STEPS) -> tuple[PerState, Flag]:
    """The distribution, and whether it is certified. It is not if the chain is slow or periodic."""
    num_states = chain.kernel.shape[0]

    def push_many(mass: PerState) -> PerState:
        return lax.fori_loop(0, _STRIDE, lambda _, mass: chain.push(mass), mass)

    target = jnp.arange(num_states) == push_many(jnp.ones(num_states)).argmax()
    memory = _memory(chain, target, min(budget, _MOST_STEPS_TO_REACH))

    type State = tuple[PerState, Flag, Count, PerState]

    def advance(state: State) -> State:
        mass = push_many(state[0])
        mass /= mass.sum()
        mass, change = _extrapolated(mass, mass - state[0], state[3])
        residual = jnp.abs(chain.push(mass) - mass) + ROUNDING * mass
        # Dividing by the total can double an error.
        errors = 2 * memory * residual * (2 - jnp.log(mass + _UNDERFLOW))
        is_certified = all_of(errors <= ENTRY_TOLERANCE * mass + _UNDERFLOW)
        is_certified &= errors.sum() <= TOLERANCE[mass.dtype]
        return mass, is_certified, state[2] + _STRIDE, change

    def goes_on(state: State) -> Flag:
        return ~state[1] & (state[2] < budget) & (memory < 10 * _SHORT_MEMORY)

    # The target is recurrent, so from there the transient states stay exactly 0.
    start = target.astype(float), jnp.bool_(False), jnp.int32(0), jnp.zeros(num_states)
    return lax.while_loop(goes_on, advance, start)[:2]


def _extrapolated(mass: PerState, change: PerState, before: PerState) -> tuple[PerState, PerState]:
    """If two changes point one way, skip to the end of their series (Aitken), and forget them."""
    overlap, length = dot(change, before), dot(before, before)
    ratio = overlap / length
    is_steady = (overlap**2 > _ALIGNED * length * dot(change, change)) & (ratio > 0) & (ratio < 1)
    ahead = jnp.maximum(mass + ratio / (1 - ratio) * change, mass / 1e3)
    return jnp.where(is_steady, ahead / ahead.sum(), mass), jnp.where(is_steady, 0, change)


def _memory(chain: Chain, target: StateMask, most_steps: int) -> Scalar:
    """k / δ, where δ is the least chance of reaching `target` within k steps."""
    type State = tuple[PerState, Count]

    def extend(state: State) -> State:
        return jnp.where(target, 1, chain.expect(state[0])), state[1] + 1

    def goes_on(state: State) -> Flag:
        return (state[1] >= _SHORT_MEMORY * min_of(state[0])) & (state[1] < most_steps)

    chances, steps = lax.while_loop(goes_on, extend, (target.astype(float), jnp.int32(1)))
    return steps / min_of(chances)
