"""Systems that are solved together, and the methods that finish what a quick one leaves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxmdp._src.kernels import Chain, Kernel
from jaxmdp._src.linear.factors import WORTH_FLOAT32, Factors
from jaxmdp._src.linear.solvers.bicgstab import solve_iteratively, try_iterating
from jaxmdp._src.linear.solvers.lu import correct_from, lu_factors, rough_factors, solve_directly
from jaxmdp._src.linear.system import Equation, System
from jaxmdp._src.support.arrays import is_integer
from jaxmdp._src.support.batch import Batch, any_in_batch, map_range
from jaxmdp._src.support.float64 import KeepDtype
from jaxmdp._src.support.types import Count, PerAction, PerState, Scalar

FACTORABLE = 1024
"""Up to this many states, a sparse chain may be factored in a dense workspace of 8 MB."""
WORTH_ITERATING = WORTH_FLOAT32
"""From this many states, other methods are tried before a float64 LU."""
CACHE_ENTRIES = 2**17
WORKSPACE_ENTRIES = 2**25

_WORTH_PAIRING = 640
"""Up to this many states one LU does not fill two cores."""

Solutions = Float[Array, "B S"]
Attempt = tuple[Solutions, Bool[Array, "B"]]
"""Solutions, and which of them are certified."""


class Task(NamedTuple):
    rhs: PerState
    slack: Scalar
    system: System
    guess: PerState | None
    factors: KeepDtype
    """The `Factors` of the system that an earlier solve left, or None."""


@dataclass(frozen=True)
class Options:
    transpose: bool
    tolerance: float
    is_partial: bool
    """Whether a guess or a slack shortens an iteration."""
    may_cancel: bool = True
    """Whether an error is allowed that is small only beside the solution for |rhs|."""
    keeps_factors: bool = False


class Solved(NamedTuple):
    solutions: Solutions
    factors: Factors | None = None


def as_weights(system: System) -> PerAction:
    policy, num_actions = system.policy, system.kernel.shape[1]
    return jax.nn.one_hot(policy, num_actions, dtype=float) if is_integer(policy) else policy


def factoring_chunk(num_states: int) -> int:
    """How many matrices a CPU should factor in one call."""
    if num_states > _WORTH_PAIRING:
        return 1
    return 2 if num_states >= WORTH_ITERATING else 4 * CACHE_ENTRIES // num_states**2


@dataclass(frozen=True)
class Group:
    tasks: Batch
    options: Options
    on_cpu: bool
    chain: Chain | None = None
    """The chain of every member, once it is known that they share one."""

    def member(self, index: Count, *, lazy: bool = False) -> Equation:
        task, options = self.tasks[index], self.options
        if lazy and self.chain is None:
            chain = task.system.kernel.weighted(as_weights(task.system)).normalized()
        else:
            chain = self.chain or task.system.kernel.under(task.system.policy)
        return Equation.of(
            task.system,
            task.rhs,
            options.tolerance,
            chain=chain,
            slack=task.slack,
            transpose=options.transpose,
        )

    @property
    def count(self) -> int:
        return len(self.tasks)

    @property
    def num_states(self) -> int:
        return self.tasks.tree.rhs.shape[-1]

    @property
    def kernel(self) -> Kernel:
        """For its kind and shape alone, as its arrays have the batch axes."""
        return self.tasks.tree.system.kernel

    @property
    def is_factorable(self) -> bool:
        return self.kernel.is_dense or self.num_states <= FACTORABLE

    def each(self, function: Callable[[Equation], Array]) -> Array:
        return map_range(lambda index: function(self.member(index)), self.count, self.count)

    def sharing_chain(self) -> "Group":
        return replace(self, chain=self.member(jnp.int32(0)).chain)

    def chunk(self, entries_each: int, cpu_entries: int) -> int:
        return max(1, (cpu_entries if self.on_cpu else WORKSPACE_ENTRIES) // entries_each)

    @property
    def direct_chunk(self) -> int:
        if not self.on_cpu:
            return self.chunk(self.num_states**2 if self.is_factorable else self.kernel.size, 0)
        is_iterated = not self.kernel.is_dense and self.num_states >= WORTH_ITERATING
        return 1 if is_iterated else factoring_chunk(self.num_states)

    def solve_each(self, solve: Callable[[Count], tuple], count: int, chunk: int) -> Solved:
        parts = 1 + self.options.keeps_factors
        return Solved(*map_range(lambda index: solve(index)[:parts], count, chunk))

    def finish(self, attempt: Callable[[], Attempt], chunk: int | None = None) -> Solved:
        """Make a quick `attempt`, and solve the members that it leaves, `chunk` at a time."""
        if (known := self.tasks.tree.factors.arrays) is None:
            solutions, certified = attempt()
        else:
            # Members were factored only because the same attempt failed on them.
            nothing = jnp.zeros((self.count, self.num_states)), jnp.zeros(self.count, bool)
            solutions, certified = lax.cond(known.is_set.all(), lambda: nothing, attempt)
        chunk = min(chunk or self.direct_chunk, self.count)
        num_pending = (~certified).sum(dtype=jnp.int32)
        keeps = self.options.keeps_factors

        def solve(members: Array) -> Solved:
            return self.solve_each(
                lambda i: self._solve_surely(members[i], solutions[members[i]]), chunk, chunk
            )

        so_far = Solved(solutions, Factors.blank(self.num_states, self.count) if keeps else None)
        if chunk == self.count == 1:
            return lax.cond(certified[0], lambda: so_far, lambda: solve(jnp.zeros(1, jnp.int32)))
        pending = jnp.argsort(certified).astype(jnp.int32)

        def solve_chunk(step: Count, so_far: Solved) -> Solved:
            positions = step * chunk + jnp.arange(chunk, dtype=jnp.int32)
            members = pending[jnp.minimum(positions, num_pending - 1)]
            return jax.tree.map(lambda old, new: old.at[members].set(new), so_far, solve(members))

        return lax.fori_loop(jnp.int32(0), (num_pending + chunk - 1) // chunk, solve_chunk, so_far)

    def solve_by_lu(self, index: Count) -> tuple[PerState, Factors]:
        equation = self.member(index)
        factors = lu_factors(equation, self.tasks[index].factors.arrays)
        return solve_directly(equation, factors, may_cancel=self.options.may_cancel), factors

    def _solve_surely(self, index: Count, start: PerState) -> tuple[PerState, Factors | None]:
        equation, factors = self.member(index), None
        # Next to γ = 1, backups may have shifted it by far more than the solution's size.
        start = jnp.where(~equation.discount.is_near_one & jnp.isfinite(start).all(), start, 0)
        if not self.is_factorable:
            return solve_iteratively(equation, start, on_cpu=self.on_cpu), None
        if self.num_states < WORTH_ITERATING:
            return self.solve_by_lu(index)
        if equation.chain.kernel.is_dense or not self.on_cpu:
            factors = rough_factors(equation, self.tasks[index].factors.arrays)
            solution, certified = correct_from(factors, equation)
        else:
            solution, certified = try_iterating(equation, start)
        directly = partial(solve_directly, equation, may_cancel=self.options.may_cancel)
        return lax.cond(any_in_batch(~certified), directly, lambda: solution), factors
