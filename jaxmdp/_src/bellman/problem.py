"""A model, a γ and a policy: read once at the door of each function, and checked again inside."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxmdp._src.bellman.undiscounted import system_of
from jaxmdp._src.kernels.graph import can_enter, reachable
from jaxmdp._src.kernels.kernel import SHORT_AXIS, combine, over_actions
from jaxmdp._src.linear import Discount, System, solve
from jaxmdp._src.model import Model, read_gamma
from jaxmdp._src.model.policy import probabilities_of, read_policy, standardize
from jaxmdp._src.model.process import check_model, in_default_float
from jaxmdp._src.support.arrays import default_float, is_integer
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.checks import MOST_STEPS, ConvergenceError, check_count, has_failed, poison
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.types import (
    Flag,
    Input,
    PerAction,
    PerState,
    Policy,
    StateMask,
    pytree,
    static,
)


@pytree
class Problem:
    """The arguments of a call, with their shapes and any concrete values checked."""

    model: Model
    discount: Discount
    policy: Any
    horizon: int | None = static(default=None)
    is_timed: bool = static(default=False)
    """Whether the policy has a time axis."""

    @classmethod
    def read(
        cls,
        model: Model,
        gamma: Input,
        policy: Input,
        horizon: int | None = None,
        *,
        needs_actions: bool = False,
    ) -> "Problem":
        check_model(model, needs_actions=needs_actions)
        horizon = None if horizon is None else check_count(horizon, "horizon", 0, MOST_STEPS)
        discount = read_gamma(gamma)
        policy, is_timed = read_policy(model, policy, horizon)
        return cls(in_default_float(model), discount, policy, horizon, is_timed)

    def prepare(self) -> "Evaluator":
        """The first step of every jitted function."""
        if self.is_timed:
            policy, each_valid = jax.vmap(standardize, (None, 0))(self.model, self.policy)
            valid = each_valid.all()
        else:
            policy, valid = standardize(self.model, self.policy)
        valid &= self.model.is_valid & self.discount.is_valid
        return Evaluator(self.model, self.discount.checked(), policy, valid)

    def verified(self, result: Array, *, visits_from: Input = None) -> Array:
        """`result`, unless it is concrete and NaN: then the error that says why.

        If the result counts visits rather than rewards, `visits_from` is where they start.
        """
        if has_failed(result):
            raise self.failure(visits_from)
        return result

    def failure(self, visits_from: Input = None) -> ValueError:
        return self.endless_failure(visits_from) or numerical_failure(self.model)

    def endless_failure(self, visits_from: Input = None) -> ConvergenceError | None:
        if self.discount.complement > 0 or self.horizon is not None or not self.model.is_valid:
            return None
        endless = np.asarray(_endless(self, visits_from))
        total = "the total reward has" if visits_from is None else "its expected visits have"
        return never_ends(self.model, int(endless.argmax()), total) if endless.any() else None


def never_ends(model: Model, state: int, total: str) -> ConvergenceError:
    return ConvergenceError(
        f"At gamma = 1, {model.labels.state(state)} never ends: once there, the process returns "
        f"to it for ever, so {total} no finite value. Use gamma < 1, pass a horizon, mark where "
        "episodes end as terminal, or use jaxmdp.average_reward for the reward per step."
    )


def numerical_failure(model: Model) -> ValueError:
    if not model.is_valid:
        return ValueError(
            "The model's rewards are NaN, which marks bad input to a constructor under jit, vmap "
            "or grad. Build it from concrete arrays to see what is wrong."
        )
    return ConvergenceError(
        f"The result overflows {default_float()}, or the solver cannot certify it: the chain "
        "mixes too slowly, or its rewards cancel over too many steps. Scale the rewards down, "
        "or move gamma further from 1."
    )


@entry_point
def _endless(problem: Problem, visits_from: PerState | None) -> StateMask:
    evaluator = problem.prepare()
    return (
        evaluator.pays_for_ever
        if visits_from is None
        else evaluator.visited_for_ever(visits_from > 0)
    )


@dataclass(frozen=True)
class Evaluator:
    """A problem inside `jit`, with inputs that are safe to compute with."""

    model: Model
    discount: Discount
    policy: Policy
    valid: Flag

    @cached_property
    def system(self) -> System:
        kernel, legal = self.model.kernel, self.model.action_mask
        system = replace(system_of(kernel, self.policy, self.discount), legal=legal)
        if (recurrent := system.recurrent) is None or is_integer(self.policy):
            return system
        upsets = lax.cond(
            any_in_batch(self.discount.is_one),
            lambda: can_enter(lax.stop_gradient(kernel), ~recurrent),
            lambda: jnp.zeros_like(legal),
        )
        upsets |= self.model.parts.rewards != 0
        return replace(system, exits=recurrent[:, None] & legal & upsets)

    @cached_property
    def probabilities(self) -> PerAction:
        return probabilities_of(self.model, self.policy)

    @cached_property
    def rewards(self) -> PerState:
        """The expected reward of each state under the policy."""
        return average(self.policy, self.model.parts.rewards)

    @property
    def pays_for_ever(self) -> StateMask:
        """At γ = 1, the recurrent states that have a reward."""
        return self.system.excluded & (self.rewards != 0)

    def visited_for_ever(self, starts: StateMask) -> StateMask:
        """At γ = 1, the recurrent states that `starts` lead to and that are not an end."""
        chain = lax.stop_gradient(self.model.kernel.weighted(self.policy))
        nowhere = jnp.zeros_like(starts)

        def search() -> StateMask:
            moves = chain.average(chain.kernel.variation(jnp.arange(len(starts), dtype=float))) > 0
            suspects = self.system.excluded & (moves | (self.rewards != 0))
            return suspects & reachable(chain, starts & suspects.any())

        if not self.discount.near_one:
            return nowhere
        _ = self.system, self.rewards  # Cached properties must not be traced inside the branch.
        return lax.cond(any_in_batch(self.discount.is_one), search, lambda: nowhere)

    def values(self) -> PerState:
        values = solve(self.system, self.rewards, may_cancel=False)
        values = jnp.where(self.model.terminal, 0, values)
        return self.finish(values, ~self.pays_for_ever.any())

    def finish(self, result: Array, valid: Flag | bool = True) -> Array:
        """`result`, or NaN throughout if it or its input is bad."""
        return poison(result, self.valid & valid & jnp.isfinite(result).all())


def average(policy: Policy, table: PerAction) -> PerState:
    """Σ_a π(a | s) table[s, a], for a finite table."""
    if not is_integer(policy):
        return over_actions("sum", jnp.multiply, policy, table)
    if table.shape[1] == 1:
        return table[:, 0]
    if table.shape[1] > SHORT_AXIS:
        return jnp.take_along_axis(table, policy[:, None], axis=1, mode="clip")[:, 0]
    return combine([jnp.where(policy == a, table[:, a], 0) for a in range(table.shape[1])], "sum")
