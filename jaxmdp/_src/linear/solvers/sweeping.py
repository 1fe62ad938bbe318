"""Members that share their chain and differ in γ."""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax

from jaxmdp._src.kernels import Dense
from jaxmdp._src.linear.group import Attempt, Group, Solved
from jaxmdp._src.linear.solvers import arnoldi
from jaxmdp._src.linear.solvers.series import sum_series
from jaxmdp._src.linear.tuning import NEAR_ONE
from jaxmdp._src.support.types import PerState

_WORTH_A_FULL_BASIS = 40


def shortest_sweep(num_states: int, needs_full_basis: bool) -> int:
    """The fewest gammas for which shared work beats separate solves."""
    if needs_full_basis:
        return _WORTH_A_FULL_BASIS
    return max(4, min(_WORTH_A_FULL_BASIS, 1600 // num_states))


def sweep(group: Group) -> Solved:
    group = group.sharing_chain()
    if not group.is_factorable:
        return group.finish(lambda: sum_series(group.member, group.count, _seed(group)), 1)
    assert group.chain is not None
    if not group.chain.kernel.is_dense:
        dense = Dense(group.chain.matrix()[:, None])
        group = replace(group, chain=dense.under(jnp.zeros(group.num_states, jnp.int32)))
    return group.finish(lambda: _sweep_in_basis(group))


def _sweep_in_basis(group: Group) -> Attempt:
    is_long, options = group.count >= _WORTH_A_FULL_BASIS, group.options
    limit = arnoldi.usual_limit(group.num_states)
    limit = limit if is_long else min(limit, group.count * group.num_states // 50)
    complements = group.each(lambda equation: equation.discount.complement)
    hardest = group.member(jnp.where(complements > 0, complements, 2).argmin().astype(jnp.int32))
    # The right-hand sides of d/dγ lie in the seed's Krylov space, given a few more vectors.
    rhs_varies = bool(group.tasks.axes_of(group.tasks.tree.rhs))
    reduction = options.tolerance * jnp.maximum(hardest.discount.complement, 1e-6)
    basis = arnoldi.krylov_basis(
        _seed(group), hardest, reduction / (1e3 if rhs_varies else 2), limit
    )
    attempt = arnoldi.solve_in_basis(basis, group.member, group.count)

    def in_complete_basis() -> Attempt:
        matrix = hardest.chain.matrix()
        basis = arnoldi.complete_basis(matrix.T if options.transpose else matrix)
        return arnoldi.solve_in_basis(basis, group.member, group.count)

    if is_long and group.on_cpu and (rhs_varies or limit < group.num_states):
        could_pass = ~attempt[1] & (complements >= NEAR_ONE)
        return lax.cond(
            could_pass.sum() >= _WORTH_A_FULL_BASIS // 2, in_complete_basis, lambda: attempt
        )
    return attempt


def _seed(group: Group) -> PerState:
    """The usable right-hand side with the least γ, scaled to 1."""
    rhs = group.tasks.tree.rhs
    if group.tasks.axes_of(rhs):
        rank = group.each(
            lambda e: jnp.where(e.is_hopeless | (e.rhs == 0).all(), 2, e.discount.gamma)
        )
        rhs = group.tasks[rank.argmin().astype(jnp.int32)].rhs
    size = jnp.abs(rhs).max()
    return jnp.where(size > 0, rhs / size, 1).ravel()
