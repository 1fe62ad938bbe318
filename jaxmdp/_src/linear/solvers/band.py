"""The moves of a chain to the next and the previous state, which can be solved for directly.

A queue or a random walk mixes too slowly for any iteration, but nearly all of it lies in this band.
"""

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.types import Count, Flag, PerState, pytree

_MOST_OUTSIDE = 0.1


@pytree
class Band:
    """The three central diagonals of I − γP, or of its transpose."""

    below: PerState
    centre: PerState
    above: PerState
    dominates: Flag
    """Whether the band holds nearly all of the chain's movement."""

    @classmethod
    def of(cls, equation: Equation) -> "Band":
        chain, states = equation.chain, jnp.arange(len(equation.rhs), dtype=jnp.int32)
        kept = equation.restrict(jnp.ones_like(equation.rhs))

        def diagonal(offset: Count) -> PerState:
            def term(p: PerState, there: Count, here: Count) -> PerState:
                return jnp.where(there == here, p, 0)

            return chain.average(chain.kernel.fold(term, states, states[:, None] + offset, "sum"))

        back, stay, on = lax.map(diagonal, jnp.arange(-1, 2, dtype=jnp.int32))
        dominates = (back + on).sum() > (1 - _MOST_OUTSIDE) * (1 - stay).sum()
        moves = -equation.discount.gamma * kept
        below, above = moves * back * jnp.roll(kept, 1), moves * on * jnp.roll(kept, -1)
        if equation.transpose:
            below, above = jnp.roll(above, 1), jnp.roll(below, -1)
        return cls(below, 1 + moves * stay, above, dominates)

    def solve(self, rhs: PerState) -> PerState:
        return lax.linalg.tridiagonal_solve(self.below, self.centre, self.above, rhs[:, None])[:, 0]
