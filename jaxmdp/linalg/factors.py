"""LU factors of I − γP: from LAPACK, or without subtraction for a chain that lives too long."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from jaxmdp.support.arrays import matmul, take
from jaxmdp.support.batch import even_parts
from jaxmdp.support.types import Count, Flag, Matrix, PerState, pytree


def may_batch_factoring() -> bool:
    """On a CPU, jaxlib 0.10 can deadlock in a batched LU."""
    return jax.__version_info__ >= (0, 11, 2)


def panels(num_states: int) -> tuple[int, int]:
    """The number and the width of the panels in which a matrix is eliminated."""
    return even_parts(num_states, min(max(24, num_states // 16), 128))


@pytree
class Factors:
    """They serve the transpose too."""

    packed: Float[Array, "S*S"]
    """The LU factors of the transpose, by column. XLA would transpose a matrix at each branch."""
    order: Int[Array, "S"]
    is_set: Flag

    @classmethod
    def of(cls, matrix: Matrix) -> "Factors":
        # The transpose is already in LAPACK's layout, and its dominant diagonal needs no row swaps.
        factors, _, order = lax.linalg.lu(matrix.T)
        return cls(factors.T.ravel(), order, jnp.bool_(True))

    @classmethod
    def without_subtraction(cls, moves: Matrix, leaks: PerState) -> "Factors":
        """The algorithm of `elimination.py` in panels, so that matrix products do the work."""
        num_states = len(leaks)
        count, width = panels(num_states)
        padding = (0, count * width - num_states)
        leaks = jnp.pad(leaks, padding, constant_values=1)
        table = jnp.concatenate([jnp.pad(moves, padding), leaks[:, None]], axis=1)
        table = lax.fori_loop(0, count, lambda k, t: _clear_panel(t, k * width, width), table)
        order = jnp.arange(num_states, dtype=jnp.int32)
        return cls(-table[:num_states, :num_states].ravel(), order, jnp.bool_(True))

    @classmethod
    def blank(cls, num_states: int, *batch: int) -> "Factors":
        """Room for float32 factors."""
        return cls(
            jnp.zeros((*batch, num_states**2), jnp.float32),
            jnp.zeros((*batch, num_states), jnp.int32),
            jnp.zeros(batch, bool),
        )

    @property
    def is_exact(self) -> bool:
        """Float64 factors are handed on only if they were found without subtraction."""
        return self.packed.dtype == jnp.float64

    def solve(self, rhs: PerState, transpose: bool) -> PerState:
        factors, order = self.packed.reshape(len(rhs), len(rhs)).T, self.order
        if transpose:
            half = solve_triangular(factors, take(rhs, order), lower=True, unit_diagonal=True)
            return solve_triangular(factors, half)
        half = solve_triangular(factors, rhs, trans=1)
        shuffled = solve_triangular(factors, half, trans=1, lower=True, unit_diagonal=True)
        return jnp.zeros_like(shuffled).at[order].set(shuffled, unique_indices=True)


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
