"""Systems that are solved together, and the one signature of the solvers that attempt them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmdp._src.kernels import Chain, Kernel
from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.system import Equation, System
from jaxmdp._src.support.arrays import is_integer
from jaxmdp._src.support.batch import Batch, map_range
from jaxmdp._src.support.types import Count, PerAction, PerState, Scalar, pytree, static


class Task(NamedTuple):
    """The arguments of one solve."""

    rhs: PerState
    slack: Scalar
    system: System
    guess: PerState | None = None
    factors: Any = None
    """Those that an earlier solve of the same system left."""


@dataclass(frozen=True)
class Options:
    """What all the members of a batch have in common."""

    transpose: bool = False
    dtype: np.dtype = np.dtype(np.float64)  # noqa: RUF009
    """The float of the caller's result."""
    is_direct: bool = False
    """Whether the caller asked for a dense LU."""
    is_warm: bool = False
    """Whether a guess or a slack shortens an iteration."""
    may_cancel: bool = True
    """Whether an error is allowed that is small only beside the solution for |rhs|."""
    keeps: Any = None
    """The class of the factors to return, if the caller wants any."""


class Attempt(NamedTuple):
    solutions: Float[Array, "B S"]
    certified: Bool[Array, "B"]
    factors: Any = None


type Solver = Callable[[Group, Attempt], Attempt]
"""(a group, the best attempt so far) -> a new attempt, which says which members it certified."""


@pytree
class Group:
    tasks: Batch
    options: Options = static()
    on_cpu: bool = static(default=True)
    members: Int[Array, "B"] | None = None
    """The positions of its members among the `tasks`, unless it has them all."""
    chain: Chain | None = None
    """The chain of every member, if they share one."""

    @property
    def count(self) -> int:
        return len(self.tasks if self.members is None else self.members)

    @property
    def num_states(self) -> int:
        return self.tasks.tree.rhs.shape[-1]

    @property
    def kernel(self) -> Kernel:
        """For its kind and shape alone, as its arrays have the batch axes."""
        return self.tasks.tree.system.kernel

    def task(self, index: Count | int) -> Task:
        return self.tasks[index if self.members is None else self.members[index]]

    def equation(self, index: Count | int, *, unmixed: bool = False) -> Equation:
        """An `unmixed` one multiplies by the whole kernel, which the members can then share."""
        task, chain = self.task(index), self.chain
        if unmixed and chain is None:
            chain = task.system.kernel.weighted(action_weights(task.system)).normalized()
        dtype, transpose = self.options.dtype, self.options.transpose
        return Equation.of(
            task.system, task.rhs, dtype, chain=chain, slack=task.slack, transpose=transpose
        )

    def sharing_chain(self) -> "Group":
        return replace(self, chain=self.equation(0).chain)

    def map[T](self, function: Callable[[Count], T], chunk: int | None = None) -> T:
        """`function` of each member's index, with `chunk` of them under each `jax.vmap`."""
        return map_range(function, self.count, self.count if chunk is None else chunk)

    def map_at_once[T](self, function: Callable[[Task], T]) -> T:
        """`function` of each of the `tasks`, with no copy of what they share."""
        results, depth = self.tasks.vmap(function), len(self.tasks.sizes)
        return jax.tree.map(lambda leaf: leaf.reshape(self.count, *leaf.shape[depth:]), results)

    def chunk(self, entries_each: int, cpu_entries: int = tuning.CACHE_ENTRIES) -> int:
        """How many members to take at once, if each needs so many floats."""
        return max(1, (cpu_entries if self.on_cpu else tuning.WORKSPACE_ENTRIES) // entries_each)

    def no_attempt(self) -> Attempt:
        return Attempt(jnp.zeros((self.count, self.num_states)), jnp.zeros(self.count, bool))


def action_weights(system: System) -> PerAction:
    policy, num_actions = system.policy, system.kernel.shape[1]
    return jax.nn.one_hot(policy, num_actions, dtype=float) if is_integer(policy) else policy
