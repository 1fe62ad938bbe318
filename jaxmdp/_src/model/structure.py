"""The forms in which a user states a sparse or factored P."""

from numbers import Integral
from typing import Any

import jax

from jaxmdp._src.kernels import Overflow
from jaxmdp._src.support.types import Input, pytree


@pytree
class Sparse:
    """Transitions as K successors for each state, or for each state and action.

    A successor listed twice is summed, and a short row is padded with probability 0.

    Attributes:
        next_states: integers, (S, K) for an MRP and (S, A, K) for an MDP.
        probabilities: the chance of each, in the same shape.
        overflow: the rest of any rows longer than K, in the `transitions` of a model that was
            built from a list of entries. Leave it out when you build your own.

    Example:
        >>> import jaxmdp as jm
        >>> jm.MRP(jm.Sparse([[0, 1], [1, 1]], [[0.5, 0.5], [1.0, 0.0]]), [1, 0]).num_states
        2
    """

    next_states: Input
    probabilities: Input
    overflow: Overflow | None = None


@jax.tree_util.register_pytree_node_class
class Kronecker:
    """Independent parts of a state: P = F₁ ⊗ F₂ ⊗ …, as `numpy.kron` gives it, but never formed.

    The last factor's index varies fastest: with factors of 3 and 4 columns, state (i, j) is
    number 4i + j. The product is (S, S) for an MRP, (S·A, S) with rows s·A + a for an MDP, and
    (U, S) as the `then` of a `PostDecision`. A model is differentiable in each factor.

    Args:
        *factors: matrices whose rows are distributions: arrays, SciPy or JAX sparse matrices, a
            square `Sparse`, or another `Kronecker`. An integer n is the identity of that size.

    Attributes:
        factors: the same, as a tuple.

    Raises:
        TypeError: if there is no factor. The model checks the rest.

    Example:
        >>> import jaxmdp as jm
        >>> weather = [[0.5, 0.5], [0.25, 0.75]]
        >>> jm.MRP(jm.Kronecker(3, weather), [0, 1] * 3)
        MRP(6 states, Kronecker 3 × 2; rewards [0, 1, 0, 1, 0, 1])
    """

    def __init__(self, *factors: Input) -> None:
        if not factors:
            raise TypeError("A Kronecker needs at least one factor.")
        self.factors = factors
        # A model records these for its own factors, since a `Sparse` does not say how wide it is.
        self.columns: tuple[int | None, ...] = (None,) * len(factors)

    def __repr__(self) -> str:
        return f"Kronecker({', '.join(map(repr, self.factors))})"

    def tree_flatten(self) -> tuple[list, tuple]:
        """The size of an identity sets shapes, so it is never traced."""
        sizes = tuple(factor if isinstance(factor, Integral) else None for factor in self.factors)
        matrices = [None if isinstance(factor, Integral) else factor for factor in self.factors]
        return matrices, (sizes, self.columns)

    @classmethod
    def tree_unflatten(cls, known: tuple, matrices: Any) -> Kronecker:
        sizes, columns = known
        product = cls(*(m if n is None else n for n, m in zip(sizes, matrices, strict=True)))
        product.columns = columns
        return product


@pytree
class PostDecision:
    """An action leads to one of U post-decision states, and chance alone acts from there.

    P(s' | s, a) = Σ_u after(u | s, a) then(s' | u), which is never formed. A backup costs one
    product with `then` and one look-up for each state and action. A model is differentiable in
    `then` and in the probabilities of a lottery.

    Attributes:
        after: the post-decision state of each state and action, as integers (S, A), or a lottery
            over K of them, as a `Sparse` (S, A, K). An MRP has no axis A.
        then: (U, S), with rows that are distributions: an array, a SciPy or JAX sparse matrix, a
            `Sparse` or a `Kronecker`.
        absorbing: (S,), 1 in the states that stay put instead, in the `transitions` of a model.
            Leave it out when you build your own.

    Example:
        Order up to a stock of 0 or 1, of which half is then sold.

        >>> import jaxmdp as jm
        >>> moves = jm.PostDecision([[0, 1], [1, 1]], [[1, 0], [0.5, 0.5]])
        >>> jm.solve(jm.MDP(moves, [[0, 1], [2, 2]]), 0.5).actions.tolist()
        [1, 0]
    """

    after: Input
    then: Input
    absorbing: Input = None
