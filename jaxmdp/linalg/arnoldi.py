"""One Krylov basis for a whole sweep of γ on a dense chain.

Arnoldi's process gives P Qᵀ = Qᵀ H + h q eᵀ, with Q orthonormal and H Hessenberg, whatever γ is.
Each γ then costs a solve with the small matrix I − γH, and its residual is a multiple of q.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.linalg.bicgstab import scrambled
from jaxmdp.linalg.system import ROUNDING, Equation
from jaxmdp.support.arrays import matmul
from jaxmdp.support.types import Count, Flag, PerState, Scalar

_BLOCK = 32
_SMALL_SIZES = (64, 256)
"""Shapes are static, so the small solves are compiled for a few sizes and the least is picked."""


class Basis(NamedTuple):
    vectors: Float[Array, "M S"]
    columns: Float[Array, "M M"]
    """Row j is column j of H."""
    size: Count
    shrinkage: Float[Array, "M"]
    """With j vectors, the seed's residual at the hardest γ is `vectors[j] / shrinkage[j]`."""


def start_basis(seed: PerState, limit: int) -> Basis:
    capacity = _BLOCK * (limit // _BLOCK + 1)
    vectors = jnp.zeros((capacity, len(seed))).at[0].set(seed / jnp.linalg.norm(seed))
    shrinkage = jnp.zeros(capacity).at[0].set(1)
    return Basis(vectors, jnp.zeros((capacity, capacity)), jnp.int32(0), shrinkage)


def extend(basis: Basis, hardest: Equation, reduction: Scalar, limit: int) -> Basis:
    """Add vectors until the seed's residual in `hardest` has fallen by `reduction`."""
    num_states = basis.vectors.shape[1]
    seed_norm = hardest.norm(basis.vectors[0])

    def advance(basis: Basis) -> Basis:
        vectors, columns, size, shrinkage = basis
        image = hardest.move(vectors[size])
        rest, column = _orthogonalize(vectors, size, image)
        # Once the basis spans an invariant subspace, it goes on in a new direction.
        spanned = matmul(rest, rest) <= ROUNDING**2 * matmul(image, image)
        rest = jnp.where(spanned, scrambled(num_states, size) - 0.5, rest)
        rest, correction = _orthogonalize(vectors, size, rest)
        length = jnp.maximum(jnp.sqrt(matmul(rest, rest)), 1e-150)
        column = jnp.where(spanned, column, (column + correction).at[size + 1].set(length))
        shrunk = shrinkage[size] / hardest.discount.gamma - matmul(column, shrinkage)
        return Basis(
            vectors.at[size + 1].set(rest / length),
            columns.at[size].set(column),
            size + 1,
            shrinkage.at[size + 1].set(shrunk / column[size + 1]),
        )

    def unfinished(basis: Basis) -> Flag:
        residual = hardest.norm(basis.vectors[basis.size]) / jnp.abs(basis.shrinkage[basis.size])
        return (basis.size < limit) & ((residual > reduction * seed_norm) | (reduction == 0))

    return lax.while_loop(unfinished, advance, basis)


def _orthogonalize(
    vectors: Float[Array, "M S"], last: Count, vector: PerState
) -> tuple[PerState, Float[Array, "M"]]:
    """`vector` less its parts along `vectors[: last + 1]`, and the sizes of those parts."""

    def remove_block(index: Count, state: tuple[Array, Array]) -> tuple[Array, Array]:
        block = lax.dynamic_slice_in_dim(vectors, index * _BLOCK, _BLOCK)
        parts = matmul(block, state[0])
        all_parts = lax.dynamic_update_slice_in_dim(state[1], parts, index * _BLOCK, axis=0)
        return state[0] - matmul(parts, block), all_parts

    start = vector, jnp.zeros(len(vectors))
    return lax.fori_loop(jnp.int32(0), last // _BLOCK + 1, remove_block, start)


def solve_in_basis(
    basis: Basis, member: Callable[[Count], Equation], count: int
) -> tuple[Float[Array, "B S"], Bool[Array, "B"]]:
    """Each member's solution within the basis, and whether it is certified."""

    def solve_with(capacity: int, index: Count) -> tuple[PerState, Flag]:
        equation, size = member(index), basis.size
        vectors = jnp.where(jnp.arange(capacity)[:, None] < size, basis.vectors[:capacity], 0)
        parts = matmul(vectors, equation.rhs)
        outside = equation.norm(equation.rhs - matmul(parts, vectors))
        gamma = equation.discount.gamma
        weights = _solve_shifted(basis.columns[:capacity, :capacity], size, gamma, parts)
        solution = matmul(weights, vectors)
        cut_off = jnp.abs(gamma * basis.columns[size - 1, size] * weights[size - 1])
        residual = outside + cut_off * equation.norm(basis.vectors[size])
        certified = equation.certifies(residual, equation.norm(solution))
        return solution, certified & ~equation.discount.is_one

    sizes = [size for size in _SMALL_SIZES if 2 * size <= len(basis.vectors)]
    branches = [jax.vmap(partial(solve_with, size)) for size in (*sizes, len(basis.vectors))]
    branch = sum((basis.size > size).astype(jnp.int32) for size in sizes)
    return lax.switch(branch, branches, jnp.arange(count, dtype=jnp.int32))


def _solve_shifted(
    columns: Float[Array, "M M"], size: Count, gamma: Scalar, rhs: Float[Array, "M"]
) -> Float[Array, "M"]:
    """Solve (I − γH) y = rhs in its leading `size` rows, in O(M) memory for each γ.

    Rotations of neighbouring columns, from the last to the first, make the matrix triangular one
    column at a time, and back substitution uses each column as soon as it is finished.
    """
    rows = jnp.arange(len(rhs), dtype=jnp.int32)

    def column(k: Count) -> Array:
        return jnp.where(rows == k, 1.0, 0.0) - gamma * columns[k]

    def triangulate(step: Count, state: tuple[Array, ...]) -> tuple[Array, ...]:
        working, rest, rotations = state
        k = size - 1 - step
        before = jnp.maximum(k - 1, 0)
        below = jnp.where(k > 0, -gamma * columns[before, k], 0)
        length = jnp.sqrt(working[k] ** 2 + below**2)
        cosine, sine, unknown = working[k] / length, below / length, rest[k] / length
        left = column(before)
        return (
            cosine * left - sine * working,
            rest - unknown * (cosine * working + sine * left),
            rotations.at[k].set(jnp.stack([cosine, sine, unknown])),
        )

    identity = jnp.zeros((len(rhs), 3)).at[:, 0].set(1)
    rotations = lax.fori_loop(jnp.int32(0), size, triangulate, (column(size - 1), rhs, identity))[2]

    def rotate_back(carried: Scalar, rotation: Array) -> tuple[Scalar, Scalar]:
        cosine, sine, unknown = rotation
        return cosine * unknown - sine * carried, cosine * carried + sine * unknown

    last, weights = lax.scan(rotate_back, rotations[0, 0] * rotations[0, 2], rotations[1:])
    return jnp.append(weights, last)
