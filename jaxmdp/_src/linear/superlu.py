"""The host's side of the sparse LU: choosing an order of the states, and SuperLU.

I − γP has a dominant diagonal, so it needs no pivoting. Without it the factors keep the signs of
the matrix, and a solve adds terms of one sign: its small entries are as accurate as its large ones.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee
from scipy.sparse.linalg import splu

NO_TICKET, DECLINED = 0, -1

_BANDED_WORK = 100
"""Operations for each transition, up to which an order within strong components will do."""
_MOST_WORK = 2000
"""A separator of w states leaves a dense block, whose w³ operations may be this many for each
transition. A square mesh of a million states takes 250."""

_tickets = itertools.cycle(range(1, 2**30))
_latest: dict[int, _Factored] = {}
"""Only the last factors are kept, since they may take hundreds of megabytes."""


class _Factored(NamedTuple):
    order: Any
    factors: Any
    graph: Any


def outdated(ticket: Any) -> Any:
    """A ticket for a new chain, which may reuse the order of the old one."""
    return DECLINED - ticket


def solve(ticket: Any, rhs: Any, transpose: Any, *matrix: Any) -> tuple[Any, int]:
    """The solution, by the factors of `ticket` if they are still kept, and their ticket."""
    ticket = int(ticket)
    if (found := _latest.get(ticket)) is None:
        if ticket == DECLINED or (found := _factor(_latest.get(outdated(ticket)), *matrix)) is None:
            return 0, DECLINED
        _latest.clear()
        _latest[ticket := ticket if ticket > 0 else next(_tickets)] = found
    solution = np.empty_like(rhs)
    # The transpose was factored, because rows of P are columns in SuperLU's layout.
    solution[found.order] = found.factors.solve(rhs[found.order], "N" if transpose else "T")
    return solution, ticket


def _factor(
    before: _Factored | None,
    states: Int[np.ndarray, "E"],
    next_states: Int[np.ndarray, "E"],
    probabilities: Float[np.ndarray, "E"],
    gamma: Float[np.ndarray, ""],
    complement: Float[np.ndarray, ""],
    kept: Float[np.ndarray, "S"],
) -> _Factored | None:
    size = len(kept)
    moves = np.where(states == next_states, 0, gamma * probabilities)
    # The diagonal is the sum of what leaves a state, since 1 minus what stays would cancel.
    diagonal = np.where(kept, complement + np.bincount(states, moves, size), 1)
    if not kept.all():
        moves *= kept[states] * kept[next_states]
    graph = scipy.sparse.csr_array((moves, (states, next_states)), (size, size))
    graph.eliminate_zeros()
    if (choice := _same_ordering(graph, before) or _ordering(graph)) is None:
        return None
    order, method = choice
    matrix = scipy.sparse.diags_array(diagonal, format="csr") - graph
    matrix = matrix[order][:, order] if method == "NATURAL" else matrix
    try:
        options = {"SymmetricMode": True, "Equil": False}
        factors = splu(matrix.T, method, diag_pivot_thresh=0, panel_size=2, options=options)
    except RuntimeError:  # A pivot cancelled to 0.
        return None
    return _Factored(order, factors, graph)


def _same_ordering(graph: Any, before: _Factored | None) -> tuple[Any, str] | None:
    """Often the actions change only the probabilities. Choosing an order is a third of the work."""
    if before is None or not (
        np.array_equal(graph.indptr, before.graph.indptr)
        and np.array_equal(graph.indices, before.graph.indices)
    ):
        return None
    return np.arange(graph.shape[0])[before.order][np.argsort(before.factors.perm_c)], "NATURAL"


def _ordering(graph: Any) -> tuple[Any, str] | None:
    """An order of the states and SuperLU's name for its own, or None if any would fill in."""
    size, budget = graph.shape[0], max(graph.nnz, graph.shape[0])
    count, labels = connected_components(graph, connection="strong")
    edges = graph.tocoo()
    here, there = labels[edges.row], labels[edges.col]
    # SciPy numbers the components successors first. It does not promise to, so this checks.
    if count > size // 8 and (here >= there).all():
        order, widths = _envelope(edges, here == there)
        if widths @ widths <= _BANDED_WORK * budget:
            return order[np.argsort(labels[order], kind="stable")], "NATURAL"
    # A hub, such as a state that all others can reset to, is eliminated last and fills one row.
    is_hub = np.bincount(edges.col, minlength=size) + np.diff(graph.indptr) > 4 * size**0.5
    widths = _envelope(edges, ~is_hub[edges.row] & ~is_hub[edges.col])[1]
    if (widths.max() + is_hub.sum()) ** 3 > _MOST_WORK * budget:
        return None
    return slice(None), "COLAMD" if is_hub.any() else "MMD_AT_PLUS_A"


def _envelope(edges: Any, chosen: Any) -> tuple[Int[np.ndarray, "S"], Float[np.ndarray, "S"]]:
    """The Cuthill-McKee order of the `chosen` edges, and how far back each state then reaches."""
    rows, columns, size = edges.row[chosen], edges.col[chosen], edges.shape[0]
    pattern = scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), edges.shape)
    order = reverse_cuthill_mckee(pattern)
    ranks, widths = np.empty(size, np.int32), np.zeros(size, np.int32)
    ranks[order] = np.arange(size)
    rows, columns = ranks[rows], ranks[columns]
    np.maximum.at(widths, np.maximum(rows, columns), abs(rows - columns))
    return order, widths.astype(float)
