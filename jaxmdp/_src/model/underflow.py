"""Whether the transitions that were too unlikely for float32 decide a chain's long run.

Such a transition is held as −0.0 (see `clean_probabilities`). It matters to no discounted value,
but given unlimited time it may be the only way out of a class of states.
"""

from enum import IntEnum

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Int
from scipy.sparse.csgraph import connected_components

from jaxmdp._src.kernels import Storage
from jaxmdp._src.model.transitions import host_entries

_DOMINANT = 1e-25
"""Beside a transition at least this likely, one that underflowed is negligible."""


class Underflow(IntEnum):
    """What was lost, judged for the policy that plays every legal action."""

    NONE = 0
    HARMLESS = 1
    DECISIVE = 2


def assess_underflow(kernel: Storage, played: Bool[np.ndarray, "S A"]) -> Underflow:
    """Decisive if the chain of the `played` actions has fewer closed classes than it seems to."""
    if (entries := host_entries(kernel)) is None:
        return Underflow.NONE
    rows, next_states, probabilities = entries
    is_lost, is_played = np.signbit(probabilities), played.ravel()[rows]
    if not (is_lost & is_played).any():
        return Underflow.NONE
    states = rows // kernel.shape[1]
    apparent, actual = (
        _count_closed_classes(states[edges], next_states[edges], kernel.shape[0])
        for edges in (is_played & (probabilities >= _DOMINANT), is_played)
    )
    return Underflow.HARMLESS if apparent == actual else Underflow.DECISIVE


def _count_closed_classes(
    states: Int[np.ndarray, "E"], next_states: Int[np.ndarray, "E"], num_states: int
) -> int:
    edges = np.ones(len(states), bool), (states, next_states)
    graph = scipy.sparse.csr_array(edges, shape=(num_states, num_states))
    count, classes = connected_components(graph, connection="strong")
    leaves = classes[states] != classes[next_states]
    return count - len(np.unique(classes[states[leaves]]))
