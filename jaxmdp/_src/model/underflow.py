"""Whether the transitions that were too unlikely for float32 decide a chain's long run.

Such a transition is held as −0.0 (see `clean_probabilities`). It matters to no discounted value,
but given unlimited time it may be the only way out of a class of states.
"""

from enum import IntEnum

import jax
import numpy as np
import scipy.sparse
from jaxtyping import Int, Real
from scipy.sparse.csgraph import connected_components

from jaxmdp._src.kernels import Factored, Storage
from jaxmdp._src.model.transitions import host_entries
from jaxmdp._src.support.arrays import is_traced, to_host

_DOMINANT = 1e-25
"""Beside a transition at least this likely, one that underflowed is negligible."""
_MOST_EDGES = 2**25
"""Factors whose graph is larger are not searched, and any loss in them counts as decisive."""


class Underflow(IntEnum):
    """What was lost, judged for the policy that plays every legal action."""

    NONE = 0
    HARMLESS = 1
    DECISIVE = 2


def assess_underflow(kernel: Storage, played: Real[np.ndarray, "S A"]) -> Underflow:
    """Decisive if the chain of the `played` actions has fewer closed classes than it seems to.

    `played` is a mask, or probabilities in which −0.0 marks those that underflowed.
    """
    if isinstance(kernel, Factored) and not is_traced(kernel):
        return _assess_factors(to_host(kernel), played)
    if (entries := host_entries(kernel)) is None:
        return Underflow.NONE
    return _assess(_played_edges(entries, played), kernel.shape[0])


def _played_edges(entries: tuple[np.ndarray, ...], played: Real[np.ndarray, "S A"]) -> list:
    rows, targets, probabilities = entries
    weights = played.ravel()[rows]
    is_played = (weights > 0) | np.signbit(weights)
    probabilities = np.where(np.signbit(weights), -0.0, probabilities * weights)
    return [column[is_played] for column in (rows // played.shape[1], targets, probabilities)]


def _assess_factors(kernel: Factored, played: Real[np.ndarray, "S A"]) -> Underflow:
    """The graph has a layer of nodes before each factor, and as many closed classes as P has."""
    stages, num_states = kernel.then.stages(), kernel.shape[0]
    tables = kernel.lottery, *(stage.factor for stage in stages)
    if not any(np.signbit(leaf).any() for leaf in jax.tree.leaves((tables, played))):
        return Underflow.NONE
    if kernel.then.size > _MOST_EDGES:
        return Underflow.DECISIVE
    played = np.where(kernel.absorbing[:, None] == 0, played, 0)
    layers = [_played_edges(host_entries(kernel.lottery) or (), played)]
    sizes = [num_states]
    for factor, before, width, behind in stages:
        rows, columns, chances = (column[:, None] for column in host_entries(factor) or ())
        outer, inner = np.arange(before)[:, None, None], np.arange(behind)
        ends = (outer * factor.shape[0] + rows) * behind, (outer * width + columns) * behind
        layers.append([x.ravel() for x in np.broadcast_arrays(*(e + inner for e in ends), chances)])
        sizes.append(before * factor.shape[0] * behind)
    starts = np.cumsum([0, *sizes])
    for layer, start, following in zip(layers, starts, [*starts[1:-1], 0], strict=False):
        layer[:2] = layer[0] + start, layer[1] + following
    return _assess(list(map(np.concatenate, zip(*layers, strict=True))), starts[-1])


def _assess(edges: list[np.ndarray], num_nodes: int) -> Underflow:
    sources, targets, probabilities = edges
    if not np.signbit(probabilities).any():
        return Underflow.NONE
    is_dominant = probabilities >= _DOMINANT
    apparent = _count_closed_classes(sources[is_dominant], targets[is_dominant], num_nodes)
    actual = 1 if apparent == 1 else _count_closed_classes(sources, targets, num_nodes)
    return Underflow.HARMLESS if apparent == actual else Underflow.DECISIVE


def _count_closed_classes(
    states: Int[np.ndarray, "E"], next_states: Int[np.ndarray, "E"], num_states: int
) -> int:
    edges = np.ones(len(states), bool), (states, next_states)
    graph = scipy.sparse.csr_array(edges, shape=(num_states, num_states))
    count, classes = connected_components(graph, connection="strong")
    leaves = classes[states] != classes[next_states]
    return count - len(np.unique(classes[states[leaves]]))
