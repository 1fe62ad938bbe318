"""LU factors of I − γP: from LAPACK, or without subtraction for a chain that lives too long."""

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.gauss_jordan import with_leaks
from jaxmdp._src.support.arrays import matmul
from jaxmdp._src.support.batch import even_parts
from jaxmdp._src.support.types import Count, Flag, Matrix, PerState, pytree, static


def factoring_chunk(num_states: int) -> int:
    """How many matrices a CPU should factor in one call."""
    if num_states >= tuning.ITERATE_FROM:
        return 2 if num_states <= tuning.PAIR_LU_UP_TO else 1
    return 4 * tuning.CACHE_ENTRIES // num_states**2


def panels(num_states: int) -> tuple[int, int]:
    """The number and the width of the panels in which a matrix is eliminated."""
    return even_parts(num_states, min(max(24, num_states // 16), 128))


@pytree
class Factors:
    """With these, both I − γP and its transpose are solved in O(S²)."""

    packed: Float[Array, "S*S"]
    """The LU factors of the tilted transpose, by column. XLA would copy a matrix at each branch."""
    is_set: Flag
    is_inverse: Flag
    """Whether `packed` holds the inverse instead, which only `solvers/gth.py` makes and uses."""
    is_exact: bool = static(default=False)
    """Whether they were found without subtraction, so that their solutions need no check."""

    @classmethod
    def of(cls, matrix: Matrix) -> "Factors":
        """They are not set if LAPACK swapped rows, which takes a matrix all but singular."""
        # The transpose is already in LAPACK's layout, and has a dominant diagonal.
        factors, swaps, _ = lax.linalg.lu((matrix * _tilt(len(matrix))[None]).T)
        is_set = (swaps == jnp.arange(len(swaps), dtype=swaps.dtype)).all()
        return cls(factors.T.ravel(), is_set, jnp.bool_(False))

    @classmethod
    def of_inverses(cls, packed: Float[Array, "B S*S"]) -> "Factors":
        return cls(packed, jnp.zeros(len(packed), bool), jnp.ones(len(packed), bool))

    @classmethod
    def without_subtraction(cls, moves: Matrix, leaks: PerState) -> "Factors":
        """The algorithm of `gauss_jordan.py` as an LU, so that matrix products do the work."""
        num_states = len(leaks)
        count, width = panels(num_states)
        table = with_leaks(moves, leaks, count * width)
        table = lax.fori_loop(0, count, lambda k, t: _clear_panel(t, k * width, width), table)
        factors, tilt = -table[:num_states, :num_states], _tilt(num_states)[None]
        factors *= jnp.where(jnp.tri(num_states, dtype=bool), tilt, tilt / tilt.T)
        return cls(factors.ravel(), jnp.bool_(True), jnp.bool_(False), is_exact=True)

    @classmethod
    def blank(cls, num_states: int, *batch: int) -> "Factors":
        return cls(jnp.zeros((*batch, num_states**2)), *jnp.zeros((2, *batch), bool))

    def solve(self, rhs: PerState, transpose: bool) -> PerState:
        factors, tilt = self.packed.reshape(len(rhs), len(rhs)).T, _tilt(len(rhs))
        if transpose:
            half = solve_triangular(factors, tilt * rhs, lower=True, unit_diagonal=True)
            return solve_triangular(factors, half)
        half = solve_triangular(factors, rhs, trans=1)
        return tilt * solve_triangular(factors, half, trans=1, lower=True, unit_diagonal=True)


def _tilt(num_states: int) -> PerState:
    """Scales for the columns, with which the diagonal wins every tie for the pivot."""
    return 1 - 2.0**-30 * jnp.arange(num_states, dtype=float)


def _clear_panel(table: Float[Array, "N N+1"], first: Count, width: int) -> Float[Array, "N N+1"]:
    """Replace some rows and columns of [γP, leaks] by their factors, negated."""
    place = jnp.arange(len(table) + 1) - first
    down, across = place[:-1, None], place[None]
    rows = lax.dynamic_slice_in_dim(table, first, width)
    columns = lax.dynamic_slice_in_dim(table, first, width, axis=1)
    ahead, below = jnp.where(across >= width, rows, 0), jnp.where(down >= width, columns, 0)
    corner = _clear_corner(lax.dynamic_slice_in_dim(rows, first, width, axis=1), ahead.sum(axis=1))
    eye, inside = jnp.eye(width), jnp.arange(width)
    ahead = matmul(solve_triangular(-corner, eye, lower=True), ahead)
    below = matmul(below, solve_triangular(-corner, eye, unit_diagonal=True))
    # With an identity in each, one product also puts the panel's own factors in their places.
    product = matmul(
        jnp.where(down == inside[None], 1, below), jnp.where(across == inside[:, None], 1, ahead)
    )
    is_replaced = (jnp.minimum(down, across) >= 0) & (jnp.minimum(down, across) < width)
    table = jnp.where(is_replaced, 0, table) + product
    return lax.dynamic_update_slice(table, corner, (first, first))


def _clear_corner(moves: Float[Array, "W W"], exits: Float[Array, "W"]) -> Float[Array, "W W"]:
    down, across = jnp.arange(len(exits))[:, None], jnp.arange(len(exits) + 1)[None]

    def clear(k: Count, table: Array) -> Array:
        onward = jnp.where(across > k, table[k][None], 0)
        pivot = onward.sum()
        row = jnp.where(across > k, onward / pivot, jnp.where(across == k, -pivot, table))
        column = jnp.where(down > k, table[:, k, None], 0)
        return jnp.where(down == k, row, table + column * (onward / pivot))

    table = jnp.concatenate([moves, exits[:, None]], axis=1)
    return lax.fori_loop(0, len(exits), clear, table)[:, :-1]
