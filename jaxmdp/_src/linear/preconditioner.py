"""The part of I − γP that BiCGSTAB solves for directly: its diagonal, or three diagonals.

The diagonal removes the time spent staying put, which may differ vastly between states. A queue
or a random walk mixes too slowly for any iteration, but nearly all of it lies in the three.
"""

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.kernels.kernel import SHORT_AXIS
from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.types import Count, Flag, PerState, pytree

_MOST_OUTSIDE = 0.1
"""The share of a chain's movement that may lie outside the three diagonals."""


@pytree
class Preconditioner:
    """A splitting I − γP = M − N, whose iteration is x ← x + M⁻¹(b − (I − γP)x)."""

    equation: Equation
    inverse_diagonal: PerState
    band: tuple[PerState, PerState, PerState] | None = None
    is_banded: Flag | bool = False

    @classmethod
    def of(cls, equation: Equation, *, on_cpu: bool) -> "Preconditioner":
        chain, kept = equation.chain, equation.restrict(jnp.ones_like(equation.rhs))
        # A chain with long rows is seldom banded, and looking would be slow to compile.
        if chain.kernel.width > SHORT_AXIS:
            return cls(equation, jnp.ones_like(kept))
        states = jnp.arange(len(kept), dtype=jnp.int32)

        def diagonal(offset: Count) -> PerState:
            def term(p: PerState, there: Count, here: Count) -> PerState:
                return jnp.where(there == here, p, 0)

            return chain.average(chain.kernel.fold(term, states, states[:, None] + offset, "sum"))

        back, stay, on = lax.map(diagonal, jnp.arange(-1, 2, dtype=jnp.int32))
        moves = -equation.discount.gamma * kept
        centre = jnp.maximum(1 + moves * stay, jnp.finfo(kept.dtype).eps)
        if not on_cpu:
            return cls(equation, 1 / centre)
        below, above = moves * back * jnp.roll(kept, 1), moves * on * jnp.roll(kept, -1)
        if equation.transpose:
            below, above = jnp.roll(above, 1), jnp.roll(below, -1)
        is_banded = (back + on).sum() > (1 - _MOST_OUTSIDE) * (1 - stay).sum()
        return cls(equation, 1 / centre, (below, centre, above), is_banded)

    def apply(self, y: PerState, steps: Count) -> tuple[PerState, PerState]:
        """x after so many `steps` from 0 on the right-hand side y, and (I − γP)x."""
        step, inverse = self.equation.step, self.inverse_diagonal
        steps = jnp.where(self.is_banded, 1, steps)
        x = lax.fori_loop(1, steps, lambda _, x: x + (y + step(x) - x) * inverse, self._solve(y))
        return x, x - step(x)

    def _solve(self, y: PerState) -> PerState:
        if self.band is None:
            return y * self.inverse_diagonal
        diagonals = self.band

        def in_band() -> PerState:
            x = lax.linalg.tridiagonal_solve(*diagonals, y[:, None])[:, 0]
            # LAPACK's pivoting would leave noise in an absorbing state that is worth 0.
            return jnp.where(
                (diagonals[0] == 0) & (diagonals[2] == 0), y * self.inverse_diagonal, x
            )

        return lax.cond(self.is_banded, in_band, lambda: y * self.inverse_diagonal)
