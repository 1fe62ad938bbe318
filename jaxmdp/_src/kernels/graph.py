"""Which states can reach which. Only whether a probability is positive matters here."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from jaxmdp._src.kernels.components import DEPTH_FIRST_FROM, Components, Graph
from jaxmdp._src.kernels.kernel import Chain, Kernel
from jaxmdp._src.support.arrays import take
from jaxmdp._src.support.batch import Batch
from jaxmdp._src.support.float64 import Memberwise, run_routine
from jaxmdp._src.support.platform import Platform
from jaxmdp._src.support.reductions import any_of
from jaxmdp._src.support.types import ActionMask, Policy, StateMask


def fixed_point(step: Callable[[Array], Array], start: Shaped[Array, "..."]) -> Array:
    """Apply a monotone `step` until nothing changes."""

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        following = step(state[0])
        return following, any_of(following != state[0])

    return lax.while_loop(lambda state: state[1], advance, (start, jnp.bool_(True)))[0]


def can_move(chain: Chain) -> StateMask:
    """The states that the chain can leave."""
    rising = jnp.arange(chain.kernel.shape[0], dtype=jnp.int32)
    falling = rising[::-1]
    return (chain.best_successor(rising) > rising) | (chain.best_successor(falling) > falling)


def can_enter(kernel: Kernel, targets: StateMask) -> ActionMask:
    return kernel.expect(targets.astype(float)) > 0


def reachable(chain: Chain, sources: StateMask) -> StateMask:
    """The states that the chain can visit from `sources`, these included."""
    return fixed_point(lambda seen: seen | (chain.push(seen.astype(float)) > 0), sources)


def _class_roots(chain: Chain) -> StateMask:
    """The highest-numbered state of each recurrent class.

    A state is one if it is the highest that it can reach, and so it is for every state it reaches.
    """
    num_states = chain.kernel.shape[0]
    states = jnp.arange(num_states, dtype=jnp.int32)

    def search(order: Int[Array, "S"], _: None) -> tuple[Array, Array]:
        best = best_reachable(chain, order)
        return jnp.argsort(-best).astype(jnp.int32), best

    # The second search is for the state whose own highest is the lowest.
    highest, lowest = lax.scan(search, states, length=2)[1]
    lowest_of_highest = highest[lowest]
    return (highest == states) & (lowest_of_highest == states)


def recurrent_states(kernel: Kernel, policy: Policy) -> StateMask:
    """The states that the chain, once there, returns to for ever."""
    return recurrent_classes(kernel, policy)[0]


def recurrent_classes(kernel: Kernel, policy: Policy) -> tuple[StateMask, StateMask]:
    """`recurrent_states`, and one state of each class that they form."""
    like = jnp.zeros(kernel.shape[0], bool)
    return run_routine(_find_recurrent, (kernel, policy), like=(like, like))


def _find_recurrent(batch: Batch, platform: Platform) -> tuple[StateMask, StateMask]:
    kernel = batch.tree[0]
    if platform.on_cpu and kernel.has_entries and kernel.shape[0] >= DEPTH_FIRST_FROM:
        return Memberwise(_by_depth_first_search, 1, unpacks=True)(batch, platform)
    return Memberwise(_by_pointer_jumping, unpacks=True)(batch, platform)


def _by_depth_first_search(kernel: Kernel, policy: Policy) -> tuple[StateMask, StateMask]:
    chain = kernel.weighted(policy)
    graph = Graph.of(chain.kernel, chain.weights)
    order = Components.of(graph, kernel.shape[0])
    recurrent = order.are_closed(graph)
    return recurrent, recurrent & (take(order.firsts, order.places) == order.places)


def _by_pointer_jumping(kernel: Kernel, policy: Policy) -> tuple[StateMask, StateMask]:
    chain = kernel.under(policy)
    roots = _class_roots(chain)
    return _classes_of(chain, roots), roots


def _classes_of(chain: Chain, roots: StateMask) -> StateMask:
    """`reachable` from the `roots`. Ever longer jumps down a class cross it in few steps."""
    num_states = len(roots)
    states = jnp.arange(num_states, dtype=jnp.int32)
    depths = chain.kernel.best_other_successor(num_states - states)
    depth = jnp.where(chain.weights > 0, depths, 0).max(axis=1)

    def jump(_: Array, state: tuple[StateMask, Array]) -> tuple[StateMask, Array]:
        seen, landings = state
        return seen.at[landings].max(seen), take(landings, landings)

    lowest_successors = jnp.where(depth > 0, num_states - depth, states)
    passed, _ = lax.fori_loop(0, num_states.bit_length(), jump, (roots, lowest_successors))
    return reachable(chain, passed)


def best_reachable(chain: Chain, order: Int[Array, "S"]) -> Int[Array, "S"]:
    """For each state, the state it can reach that comes last in `order`."""

    def look_further(ranks: Int[Array, "S"]) -> Int[Array, "S"]:
        ranks = jnp.maximum(ranks, chain.best_successor(ranks))
        # Pointer jumping: a state reaches all that its best state does, which shortens long paths.
        return take(ranks, take(order, ranks))

    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))
    return take(order, fixed_point(look_further, ranks))
