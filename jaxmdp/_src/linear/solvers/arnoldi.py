"""One Krylov basis for a whole sweep of γ on a dense chain.

Arnoldi's process gives P Qᵀ = Qᵀ H + h q eᵀ, with Q orthonormal and H Hessenberg, whatever γ is.
Each γ then costs a solve with the small matrix I − γH, and its residual is a multiple of q.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxmdp._src.kernels import Dense
from jaxmdp._src.kernels.graph import fixed_point
from jaxmdp._src.linear import accuracy, tuning
from jaxmdp._src.linear.group import Attempt, Group
from jaxmdp._src.linear.solvers.series import common_rhs
from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.arrays import item, items, matmul, with_item
from jaxmdp._src.support.reductions import min_of, sum_of
from jaxmdp._src.support.types import Count, Flag, PerState, Scalar

_BLOCK = 24
"""The basis is read this many vectors at a time, which skips its unused rows."""
_WIDE_BLOCK = 64
"""The same for products with many columns."""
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
    evenness = jnp.maximum(min_of(jnp.abs(seed)) / hardest.norm(seed), 1e-6)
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
    first = seed / jnp.sqrt(sum_of(seed**2))
    wanted, places = reduction * hardest.norm(first), jnp.arange(limit + 1, dtype=jnp.int32)

    def advance(state: tuple[Basis, PerState, Array, Flag]) -> tuple:
        (vectors, columns, size, _), newest, shrinkage, _ = state
        vectors = with_item(vectors, size, newest)
        rest, column = _orthogonalize(hardest.move(newest), vectors, size + 1)
        length = jnp.sqrt(sum_of(rest**2))
        column = jnp.where(places == size + 1, length, jnp.pad(column, (0, 1)))
        # With j vectors, the residual is vector j over shrinkage[j], which needs no solve.
        weights = jnp.where(places == size, 1 / hardest.discount.gamma, 0) - column
        shrunk = sum_of(weights * shrinkage) / length
        basis = Basis(vectors, with_item(columns, size, column), size + 1, hardest.norm(rest))
        is_short = basis.overhang > wanted * jnp.abs(shrunk) * length
        return basis, rest / length, with_item(shrinkage, size + 1, shrunk), is_short

    empty = Basis(
        jnp.zeros((limit, len(seed))), jnp.zeros((limit, limit + 1)), jnp.int32(0), jnp.zeros(())
    )
    start = empty, first, 1.0 * (places == 0), jnp.bool_(True)
    return lax.while_loop(lambda state: state[3] & (state[0].size < limit), advance, start)[0]


def _orthogonalize(
    vector: PerState, vectors: Float[Array, "M S"], size: Count
) -> tuple[PerState, Float[Array, "M"]]:
    """What is left of `vector` beside the first `size` of `vectors`, and its parts along them."""
    height = min(_BLOCK, len(vectors))
    blocks = lax.div(size + height - 1, jnp.int32(height))

    def remove(step: Count, state: tuple[PerState, Array]) -> tuple[PerState, Array]:
        rest, column = state
        first = lax.rem(step, blocks) * height
        block = items(vectors, first, height)
        parts = matmul(block, rest)
        total = items(column, first, height) + parts
        return rest - matmul(parts, block), with_item(column, first, total)

    # One pass leaves rounding errors that grow as the basis converges.
    return lax.fori_loop(jnp.int32(0), 2 * blocks, remove, (vector, jnp.zeros(len(vectors))))


def _solve_in_basis(basis: Basis, group: Group) -> Attempt:
    """The error is known only in norm, so it must be small beside the least entry."""
    vectors, columns, size, overhang = basis
    shared, sources = group.equation(0), group.tasks.tree.rhs.reshape(-1, group.num_states) != 0
    # Outside these states every solution is exactly 0.
    support = fixed_point(lambda seen: seen | (shared.move(1.0 * seen) > 0), sources.any(axis=0))

    rhs, gammas = group.map(lambda i: ((e := group.equation(i)).rhs, e.discount.gamma))
    # A right-hand side that all share is projected once. Only γ = 1 changes it, and is not served.
    rhs = rhs if group.tasks.axes_of(group.tasks.tree.rhs) else group.task(0).rhs[None]
    height = min(_WIDE_BLOCK, len(vectors))

    def over_blocks[T](step: Callable[[Count, Array, T], T], start: T) -> T:
        """`step(first, rows, state)` for the rows in use, of which there may be a tenth."""

        def advance(index: Count, state: T) -> T:
            first = jnp.minimum(index * height, len(vectors) - height)
            is_new = first + jnp.arange(height) >= index * height
            return step(first, items(vectors, first, height) * is_new[:, None], state)

        return lax.fori_loop(jnp.int32(0), (size + height - 1) // height, advance, start)

    def project(first: Count, block: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        along = matmul(block, rhs.T)
        parts = with_item(state[0], first, items(state[0], first, height) + along)
        return parts, state[1] - matmul(along.T, block)

    parts, outside = over_blocks(project, (jnp.zeros((len(vectors), len(rhs))), rhs))
    parts = jnp.broadcast_to(parts, (len(vectors), group.count))
    weights = _solve_shifted(columns[:, :-1], size, gammas, parts)
    solutions = over_blocks(
        lambda first, block, total: total + matmul(items(weights, first, height).T, block),
        jnp.zeros((group.count, group.num_states)),
    )
    solutions, outside = (
        jnp.where(support, solutions, 0),
        jnp.broadcast_to(outside, solutions.shape),
    )
    overhangs = gammas * jnp.abs(item(weights, size - 1)) * overhang

    def is_certified(index: Count, x: PerState, outside: PerState, overhang: Scalar) -> Flag:
        equation = group.equation(index)
        norms = equation.norm(outside) + overhang, equation.norm(x)
        least = min_of(jnp.where(support, jnp.abs(x) + jnp.abs(equation.rhs), jnp.inf))
        in_norm = accuracy.passes_in_norm(equation, *norms) & ~equation.discount.is_one
        return in_norm & accuracy.norm_proves_entries(equation, *norms, least)

    rows = jnp.arange(group.count), solutions, outside, overhangs
    return Attempt(solutions, jax.vmap(is_certified)(*rows))


def _solve_shifted(
    columns: Float[Array, "M M"], size: Count, gammas: Float[Array, "B"], rhs: Float[Array, "M B"]
) -> Float[Array, "M B"]:
    """Solve (I − γH) y = rhs in its leading `size` rows, in O(M) memory for each γ.

    Rotations of neighbouring columns, from the last to the first, make the matrix triangular one
    column at a time, and back substitution uses each column as soon as it is finished.
    """
    rows = jnp.arange(len(rhs), dtype=jnp.int32)[:, None]

    def column(k: Count) -> Array:
        return jnp.where(rows == k, 1.0, 0.0) - gammas[None] * item(columns, k)[:, None]

    def triangulate(state: tuple) -> tuple:
        k, working, rest, rotations = state
        left, pivot = column(jnp.maximum(k - 1, 0)), item(working, k)
        below = jnp.where(k > 0, item(left, k), 0)
        rotation = jnp.stack([pivot, below, item(rest, k)]) / jnp.sqrt(pivot**2 + below**2)[None]
        cosine, sine, unknown = lax.optimization_barrier(rotation)[:, None]
        return (
            k - 1,
            cosine * left - sine * working,
            rest - unknown * (cosine * working + sine * left),
            with_item(rotations, k, rotation),
        )

    def rotate_back(k: Count, weights: Array) -> Array:
        """Row k − 1 holds what has been carried so far."""
        (cosine, sine, unknown), carried = item(rotations, k), item(weights, k - 1)
        pair = jnp.stack([cosine * carried + sine * unknown, cosine * unknown - sine * carried])
        return with_item(weights, k - 1, pair)

    start = size - 1, column(size - 1), rhs, jnp.zeros((len(rhs), 3, len(gammas)))
    rotations = lax.while_loop(lambda state: state[0] >= 0, triangulate, start)[3]
    first = jnp.where(rows == 0, rotations[:1, 0] * rotations[:1, 2], 0)
    return lax.fori_loop(jnp.int32(1), size, rotate_back, first)
