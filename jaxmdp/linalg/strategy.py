"""Which solver a batch of systems gets.

A quick method tries the whole batch, sharing what its members share. Each member that it cannot
certify then goes alone to a method that always works, so one hard member slows no other.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp.linalg import arnoldi
from jaxmdp.linalg.backups import accelerated_backups
from jaxmdp.linalg.bicgstab import solve_iteratively
from jaxmdp.linalg.direct import solve_directly
from jaxmdp.linalg.discount import DELICATE
from jaxmdp.linalg.doubling import solve_by_doubling
from jaxmdp.linalg.elimination import WORTH_UNROLLING, eliminate, eliminate_one, tableau
from jaxmdp.linalg.series import sum_series
from jaxmdp.linalg.system import Equation, System, moves_and_leaks
from jaxmdp.support.arrays import is_integer, matmul
from jaxmdp.support.batch import Batch, map_chunks, map_range
from jaxmdp.support.fusion import stored
from jaxmdp.support.types import Count, PerAction, PerState, Scalar
from jaxmdp.transitions import Chain, Dense
from jaxmdp.transitions.kernel import SHORT_AXIS, combine

TINY = 16
"""Up to this many states elimination beats all else, and in a large batch up to twice as many."""
FACTORABLE = 1024
"""Up to this many states, a sparse chain may be factored in a dense workspace of 8 MB."""

_WORTH_ITERATING = 256
_FEWEST_BACKUPS = 25
_WORTH_A_FULL_BASIS = 40
_SPARSE_BUDGET = 150
_CACHE_ENTRIES = 2**17
_WORKSPACE_ENTRIES = 2**25

Solutions = Float[Array, "B S"]
Attempt = tuple[Solutions, Bool[Array, "B"]]


class Task(NamedTuple):
    rhs: PerState
    slack: Scalar
    system: System
    guess: PerState | None


def solve_batch(
    batch: Batch, transpose: bool, tolerance: float, is_partial: bool, on_cpu: bool
) -> Array:
    """Solve a batch of `Task`s, in groups that share a chain if there are any."""
    system = batch.tree.system
    every_axis = set(range(len(batch.sizes)))
    chain_axes = batch.axes_of((system.kernel, system.policy, system.recurrent))
    gamma_axes = batch.axes_of(system.discount) - chain_axes
    rhs_axes = every_axis - chain_axes - gamma_axes
    num_states = batch.tree.rhs.shape[-1]

    if num_states <= TINY:
        method, axes = _Group.eliminate, every_axis
    elif is_integer(system.policy) and system.kernel.sole_successors() is not None:
        method, axes = _Group.follow_paths, every_axis
    elif batch.count(rhs_axes) > max(1, min(batch.count(gamma_axes), 8)):
        method, axes = _Group.solve_many_rhs, rhs_axes
    elif batch.count(gamma_axes) >= _shortest_sweep(num_states):
        method, axes = _Group.sweep, gamma_axes
    elif num_states <= 2 * TINY and len(batch) >= WORTH_UNROLLING:
        method, axes = _Group.eliminate, every_axis
    else:
        method, axes = _Group.solve_separately, every_axis

    def solve_group(tasks: Batch) -> Solutions:
        group = _Group(tasks, transpose, tolerance, is_partial, on_cpu)
        is_exact = method in (_Group.eliminate, _Group.follow_paths)
        if is_exact or not system.discount.near_one or num_states > FACTORABLE:
            return method(group)
        return group.rescue(method(group))

    return batch.map_groups(solve_group, axes)


def _shortest_sweep(num_states: int) -> int:
    """The fewest gammas for which shared work beats separate solves."""
    return max(4, min(_WORTH_A_FULL_BASIS, 1600 // num_states))


def _as_weights(system: System) -> PerAction:
    policy, num_actions = system.policy, system.kernel.shape[1]
    return jax.nn.one_hot(policy, num_actions, dtype=float) if is_integer(policy) else policy


@dataclass(frozen=True)
class _Group:
    tasks: Batch
    transpose: bool
    tolerance: float
    is_partial: bool
    """Whether a guess or a slack shortens an iteration."""
    on_cpu: bool
    chain: Chain | None = None
    """The chain of every member, once it is known that they share one."""

    def member(self, index: Count, *, lazy: bool = False) -> Equation:
        rhs, slack, system, _ = self.tasks[index]
        if lazy and self.chain is None:
            chain = system.kernel.weighted(_as_weights(system)).normalized()
        else:
            chain = self.chain or system.kernel.under(system.policy)
        return Equation.of(
            system, rhs, self.tolerance, chain=chain, slack=slack, transpose=self.transpose
        )

    @property
    def count(self) -> int:
        return len(self.tasks)

    @property
    def num_states(self) -> int:
        return self.tasks.tree.rhs.shape[-1]

    @property
    def is_factorable(self) -> bool:
        return self.tasks.tree.system.kernel.is_dense or self.num_states <= FACTORABLE

    def eliminate(self) -> Solutions:
        def solve_chunk(members: Array) -> Solutions:
            def columns(function: Callable[[Equation], Any]) -> Any:
                return jax.vmap(lambda index: function(self.member(index)), out_axes=-1)(members)

            discounts, excluded, rhs = columns(lambda e: (e.discount, e.excluded, e.rhs))
            matrices = self._matrices(members)

            def build(excluded: Array | None) -> Array:
                return tableau(*moves_and_leaks(matrices, discounts, excluded), rhs, self.transpose)

            if excluded is None or len(members) == 1:
                return eliminate(build(excluded), self.transpose).T
            tableaux = lax.cond(excluded.any(), lambda: build(excluded), lambda: build(None))
            return eliminate(tableaux, self.transpose).T

        chunk = max(128, self._chunk(self.num_states**2, _CACHE_ENTRIES // 32))
        return map_chunks(solve_chunk, self.count, chunk)

    def rescue(self, solutions: Solutions) -> Solutions:
        """A chain that lives for over 1e15 steps defeats LU, but not elimination."""

        def solve_one(index: Count, solutions: Solutions) -> Solutions:
            equation = self.member(index)
            is_lost = jnp.isnan(solutions[index, 0]) & (equation.discount.complement < DELICATE)
            solution = lax.cond(
                is_lost & ~equation.is_hopeless, eliminate_one, lambda _: solutions[index], equation
            )
            return solutions.at[index].set(solution)

        count = jnp.where(jnp.isnan(solutions[:, 0]).any(), self.count, 0).astype(jnp.int32)
        return lax.fori_loop(jnp.int32(0), count, solve_one, solutions)

    def _matrices(self, members: Array) -> Float[Array, "S S B"]:
        kernel = self.tasks[0].system.kernel
        if self.tasks.axes_of(self.tasks.tree.system.kernel) or len(members) == 1:
            systems = jax.vmap(lambda index: self.tasks[index].system)(members)
            return jax.vmap(lambda s: s.kernel.under(s.policy).matrix(), out_axes=-1)(systems)
        num_actions = kernel.shape[1]
        each_action = jnp.broadcast_to(jnp.eye(num_actions)[:, None], (num_actions, *kernel.shape))
        matrices = jax.vmap(kernel.mix)(each_action / kernel.row_sums())
        weights = jax.vmap(lambda index: _as_weights(self.tasks[index].system), out_axes=-1)(
            members
        )
        if num_actions > SHORT_AXIS:
            return matmul(jnp.moveaxis(matrices, 0, -1), weights)
        weights = stored(weights)
        return combine(
            [matrices[a, ..., None] * weights[:, None, a] for a in range(num_actions)], "sum"
        )

    def follow_paths(self) -> Solutions:
        def solve_one(index: Count) -> PerState:
            equation = self.member(index)
            successors = equation.chain.kernel.sole_successors()
            assert successors is not None
            return solve_by_doubling(equation, successors[:, 0])

        return map_range(solve_one, self.count, self._chunk(self.num_states, _CACHE_ENTRIES // 8))

    def solve_separately(self) -> Solutions:
        """Members whose chains differ, or that are too few to share anything."""
        kernel = self.tasks.tree.system.kernel
        if self._shares_products():
            chunk = self._chunk(self.num_states * kernel.shape[1], _CACHE_ENTRIES)
            attempt = self._back_up(max(self._budget, 50), max(chunk, 64))
            return self._finish(attempt, self._direct_chunk)
        if self.num_states < _WORTH_ITERATING // (2 if self.is_partial else 1):
            return map_range(
                lambda index: solve_directly(self.member(index)), self.count, self._direct_chunk
            )
        if not self.on_cpu and self.count > 1:
            return self._finish(self._back_up(self._budget, self._direct_chunk), self._direct_chunk)

        # The cheaper a product is, the more of them should share one check of the residual.
        stride = 1 if kernel.is_dense else 2 if kernel.width > 5 else 4

        def solve_one(index: Count) -> PerState:
            equation = self.member(index)
            x, certified = accelerated_backups(
                equation, self._budget, stride, self.tasks[index].guess
            )
            return lax.cond(certified, lambda: x, lambda: self._solve_surely(equation, x))

        return map_range(solve_one, self.count, 1)

    def solve_many_rhs(self) -> Solutions:
        """Members that share their matrix, as the columns of a Jacobian do."""
        group = self._sharing_chain()
        chunk = max(1, _WORKSPACE_ENTRIES // self.num_states)
        if not self.is_factorable:
            return group.solve_separately()
        budget = self._budget * 8 // (8 + self.count)
        if budget < _FEWEST_BACKUPS:
            return map_range(
                lambda index: solve_directly(group.member(index), is_shared=True), self.count, chunk
            )
        return group._finish(group._back_up(budget, chunk), chunk)

    def sweep(self) -> Solutions:
        """Members that share their chain and differ in γ."""
        group = self._sharing_chain()
        if not self.is_factorable:
            return group._finish(sum_series(group.member, self.count, group._seed()), 1)
        assert group.chain is not None
        if not group.chain.kernel.is_dense:
            dense = Dense(group.chain.matrix()[:, None])
            group = replace(group, chain=dense.under(jnp.zeros(self.num_states, jnp.int32)))
        return group._finish(group._sweep_in_basis(), self._direct_chunk)

    def _sweep_in_basis(self) -> Attempt:
        is_long = self.count >= _WORTH_A_FULL_BASIS
        limit = arnoldi.usual_limit(self.num_states)
        limit = limit if is_long else min(limit, self.count * self.num_states // 50)
        complements = self._each(lambda equation: equation.discount.complement)
        hardest = self.member(jnp.where(complements > 0, complements, 2).argmin().astype(jnp.int32))
        # The right-hand sides of d/dγ lie in the seed's Krylov space, given a few more vectors.
        rhs_varies = bool(self.tasks.axes_of(self.tasks.tree.rhs))
        reduction = self.tolerance * jnp.maximum(hardest.discount.complement, 1e-6)
        basis = arnoldi.krylov_basis(
            self._seed(), hardest, reduction / (1e3 if rhs_varies else 2), limit
        )
        attempt = arnoldi.solve_in_basis(basis, self.member, self.count)

        def in_complete_basis() -> Attempt:
            matrix = hardest.chain.matrix()
            basis = arnoldi.complete_basis(matrix.T if self.transpose else matrix)
            return arnoldi.solve_in_basis(basis, self.member, self.count)

        if is_long and self.on_cpu and (rhs_varies or limit < self.num_states):
            could_pass = ~attempt[1] & (complements >= DELICATE)
            return lax.cond(
                could_pass.sum() >= _WORTH_A_FULL_BASIS // 2, in_complete_basis, lambda: attempt
            )
        return attempt

    def _seed(self) -> PerState:
        """The usable right-hand side with the least γ, scaled to 1."""
        rhs = self.tasks.tree.rhs
        if self.tasks.axes_of(rhs):
            rank = self._each(
                lambda e: jnp.where(e.is_hopeless | (e.rhs == 0).all(), 2, e.discount.gamma)
            )
            rhs = self.tasks[rank.argmin().astype(jnp.int32)].rhs
        size = jnp.abs(rhs).max()
        return jnp.where(size > 0, rhs / size, 1).ravel()

    def _each(self, function: Callable[[Equation], Array]) -> Array:
        return map_range(lambda index: function(self.member(index)), self.count, self.count)

    def _sharing_chain(self) -> "_Group":
        return replace(self, chain=self.member(jnp.int32(0)).chain)

    def _shares_products(self) -> bool:
        """Whether one matrix product with the whole kernel should step many policies at once."""
        kernel = self.tasks.tree.system.kernel
        is_shared = kernel.is_dense and not self.tasks.axes_of(kernel)
        return (
            is_shared
            and self.count >= max(16, 4096 // self.num_states)
            and kernel.shape[1] <= (6 if self.num_states > 256 else 16)
        )

    def _back_up(self, budget: int, chunk: int) -> Attempt:
        lazy = self._shares_products()
        stride = 4 if self.num_states <= 256 or not self.on_cpu else 2
        return map_range(
            lambda index: accelerated_backups(self.member(index, lazy=lazy), budget, stride),
            self.count,
            chunk,
        )

    def _finish(self, attempt: Attempt, chunk: int) -> Solutions:
        """Solve the members that are not certified, `chunk` at a time."""
        solutions, certified = attempt
        chunk = min(chunk, self.count)
        pending = jnp.argsort(certified).astype(jnp.int32)
        num_pending = (~certified).sum(dtype=jnp.int32)

        def solve_chunk(step: Count, solutions: Solutions) -> Solutions:
            positions = step * chunk + jnp.arange(chunk, dtype=jnp.int32)
            members = pending[jnp.minimum(positions, num_pending - 1)]
            solved = map_range(lambda i: self._solve_surely(self.member(members[i])), chunk, chunk)
            return solutions.at[members].set(solved)

        return lax.fori_loop(
            jnp.int32(0), (num_pending + chunk - 1) // chunk, solve_chunk, solutions
        )

    def _solve_surely(self, equation: Equation, start: PerState | None = None) -> PerState:
        if self.is_factorable:
            return solve_directly(equation)
        if start is not None:
            # Next to γ = 1, backups may have shifted it by far more than the solution's size.
            is_usable = (equation.discount.complement >= DELICATE) & jnp.isfinite(start).all()
            start = jnp.where(is_usable, start, 0)
        return solve_iteratively(equation, start, on_cpu=self.on_cpu)

    @property
    def _budget(self) -> int:
        """About how many backups cost as much as the method that would replace them."""
        if self.tasks.tree.system.kernel.is_dense:
            return max(self.num_states // 5, 1)
        return min(self.num_states // 3, _SPARSE_BUDGET)

    @property
    def _direct_chunk(self) -> int:
        """On a CPU one large LU fills the cores, and jaxlib 0.10 can deadlock in a batched one."""
        entries = self.num_states**2 if self.is_factorable else self.tasks.tree.system.kernel.size
        is_looped = jax.__version_info__ < (0, 11, 2) or self.num_states >= _WORTH_ITERATING
        return self._chunk(entries, 0 if is_looped else 4 * _CACHE_ENTRIES)

    def _chunk(self, entries_each: int, cpu_entries: int) -> int:
        return max(1, (cpu_entries if self.on_cpu else _WORKSPACE_ENTRIES) // entries_each)
