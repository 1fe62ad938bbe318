"""One Krylov basis for a whole sweep of γ on a dense chain.

Arnoldi's process gives P Qᵀ = Qᵀ H + h q eᵀ, with Q orthonormal and H Hessenberg, whatever γ is.
Each γ then costs a solve with the small matrix I − γH, and its residual is a multiple of q.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp._src.kernels import Dense
from jaxmdp._src.kernels.graph import fixed_point
from jaxmdp._src.linear import accuracy, tuning
from jaxmdp._src.linear.group import Attempt, Group
from jaxmdp._src.linear.solvers.series import common_rhs
from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.arrays import dot, matmul
from jaxmdp._src.support.types import Count, Flag, PerState, Scalar

_BLOCK = 24
"""The basis is read this many vectors at a time, which skips its unused rows."""
_SERIES_REACH = 40
"""With 1 − γ over this divided by S, a power series is exact within S terms."""


class Basis(NamedTuple):
    vectors: Float[Array, "M S"]
    """The rows of Q, then zeros."""
    columns: Float[Array, "M M+1"]
    """Row j is column j of H."""
    size: Count
    overhang: Scalar
    """The norm of h q."""


def arnoldi(group: Group, so_far: Attempt) -> Attempt:
    """A basis for the Krylov space of the right-hand side, grown until the highest γ is solved."""
    size, sparse_group = group.num_states, group
    assert group.chain is not None
    if not group.chain.kernel.is_dense:
        dense = Dense(group.chain.matrix()[:, None])
        group = replace(group, chain=dense.under(jnp.zeros(size, jnp.int32)))
    # Enough vectors for a chain that diffuses over a plane, as a gridworld does.
    limit = min(size, 32 + 10 * math.isqrt(size))
    if group.count < tuning.FULL_BASIS_GAMMAS:
        limit = min(limit, group.count * size // 50)
    complements = group.map(lambda index: group.equation(index).discount.complement)
    hardest = group.equation(jnp.where(complements > 0, complements, 2).argmin().astype(jnp.int32))
    seed = common_rhs(group)
    # The more uneven the seed, the smaller the least entry of a solution may be.
    evenness = jnp.maximum(jnp.abs(seed).min() / hardest.norm(seed), 1e-6)
    reduction = jnp.minimum(
        accuracy.TOLERANCE[hardest.dtype] / 2, accuracy.ENTRY_TOLERANCE * evenness
    ) * jnp.maximum(hardest.discount.complement, 1e-6)
    if group.tasks.axes_of(group.tasks.tree.rhs):
        # The right-hand sides of d/dγ lie in the seed's Krylov space, given a few more vectors.
        reduction /= 500
    basis = _krylov_basis(seed, hardest, jnp.maximum(reduction, 1e-16), limit)
    return _solve_in_basis(basis, sparse_group)


def hessenberg(group: Group, so_far: Attempt) -> Attempt:
    """LAPACK's Hessenberg reduction: a complete basis, for any chain and right-hand side.

    It runs only if it would serve enough members, of those that a power series would be slow for.
    """

    def reduce() -> Attempt:
        matrix = group.equation(0).chain.matrix()
        packed, scales = lax.linalg.hessenberg(matrix.T if group.options.transpose else matrix)
        inner = lax.linalg.householder_product(packed[1:, :-1], scales)
        vectors = jnp.pad(inner.T, ((1, 0), (1, 0))).at[0, 0].set(1)
        columns = jnp.pad(jnp.triu(packed, -1).T, ((0, 0), (0, 1)))
        return _solve_in_basis(
            Basis(vectors, columns, jnp.int32(len(matrix)), jnp.zeros(())), group
        )

    complements = group.map(lambda index: group.equation(index).discount.complement)
    is_slow = complements * group.num_states < _SERIES_REACH
    is_slow |= bool(group.tasks.axes_of(group.tasks.tree.rhs))
    served = ~so_far.certified & (complements >= tuning.NEAR_ONE) & is_slow
    return lax.cond(served.sum() >= tuning.FULL_BASIS_GAMMAS // 2, reduce, group.no_attempt)


def _krylov_basis(seed: PerState, hardest: Equation, reduction: Scalar, limit: int) -> Basis:
    """Add vectors until the residual of `seed` in the `hardest` equation falls by `reduction`."""
    first = seed / jnp.sqrt(dot(seed, seed))
    wanted = reduction * hardest.norm(first)

    def advance(state: tuple[Basis, PerState, Array]) -> tuple[Basis, PerState, Array]:
        (vectors, columns, size, _), newest, shrinkage = state
        vectors = vectors.at[size].set(newest)
        rest, column = _orthogonalize(hardest.move(newest), vectors, size + 1)
        length = jnp.sqrt(dot(rest, rest))
        column = jnp.pad(column, (0, 1)).at[size + 1].set(length)
        # With j vectors, the residual is vector j over shrinkage[j], which needs no solve.
        shrunk = (shrinkage[size] / hardest.discount.gamma - dot(column, shrinkage)) / length
        basis = Basis(vectors, columns.at[size].set(column), size + 1, hardest.norm(rest))
        return basis, rest / length, shrinkage.at[size + 1].set(shrunk)

    def unfinished(state: tuple[Basis, PerState, Array]) -> Flag:
        basis, newest, shrinkage = state
        return (basis.size < limit) & (
            hardest.norm(newest) > wanted * jnp.abs(shrinkage[basis.size])
        )

    empty = Basis(
        jnp.zeros((limit, len(seed))), jnp.zeros((limit, limit + 1)), jnp.int32(0), jnp.zeros(())
    )
    return lax.while_loop(unfinished, advance, (empty, first, jnp.zeros(limit + 1).at[0].set(1)))[0]


def _orthogonalize(
    vector: PerState, vectors: Float[Array, "M S"], size: Count
) -> tuple[PerState, Float[Array, "M"]]:
    """What is left of `vector` beside the first `size` of `vectors`, and its parts along them."""
    height = min(_BLOCK, len(vectors))
    blocks = (size + height - 1) // height

    def remove(step: Count, state: tuple[PerState, Array]) -> tuple[PerState, Array]:
        rest, column = state
        first = step % blocks * height
        block = lax.dynamic_slice_in_dim(vectors, first, height)
        parts = matmul(block, rest)
        total = lax.dynamic_slice_in_dim(column, first, height) + parts
        return rest - matmul(parts, block), lax.dynamic_update_slice_in_dim(column, total, first, 0)

    # One pass leaves rounding errors that grow as the basis converges.
    return lax.fori_loop(jnp.int32(0), 2 * blocks, remove, (vector, jnp.zeros(len(vectors))))


def _solve_in_basis(basis: Basis, group: Group) -> Attempt:
    """The error is known only in norm, so it must be small beside the least entry."""
    vectors, columns, size, overhang = basis
    shared, sources = group.equation(0), group.tasks.tree.rhs.reshape(-1, group.num_states) != 0
    # Outside these states every solution is exactly 0.
    support = fixed_point(lambda seen: seen | (shared.move(1.0 * seen) > 0), sources.any(axis=0))

    def solve(index: Count) -> Attempt:
        equation = group.equation(index)
        gamma, parts = equation.discount.gamma, matmul(vectors, equation.rhs)
        weights = _solve_shifted(columns[:, :-1], size, gamma, parts)
        x = jnp.where(support, matmul(weights, vectors), 0)
        outside = equation.norm(equation.rhs - matmul(parts, vectors))
        norms = outside + gamma * jnp.abs(weights[size - 1]) * overhang, equation.norm(x)
        least = jnp.where(support, jnp.abs(x) + jnp.abs(equation.rhs), jnp.inf).min()
        certified = accuracy.passes_in_norm(equation, *norms) & ~equation.discount.is_one
        return Attempt(x, certified & accuracy.norm_proves_entries(equation, *norms, least))

    return group.map(solve)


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
