"""The arguments of a call: read once at the door of each function, and checked again inside."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxmdp._src.bellman import undiscounted
from jaxmdp._src.bellman.dead_ends import minus_infinity
from jaxmdp._src.bellman.operator import Bellman
from jaxmdp._src.bellman.stopping import read_positive
from jaxmdp._src.linear import Discount, System, solve, solve_and_keep
from jaxmdp._src.model import Model, read_gamma
from jaxmdp._src.model.alignment import aligned
from jaxmdp._src.model.policy import (
    Softmax,
    even_over,
    lost_actions,
    may_have_tiny_entry,
    probabilities_of,
    read_policy,
    standardize,
)
from jaxmdp._src.model.process import check_model, in_default_float
from jaxmdp._src.model.underflow import Underflow
from jaxmdp._src.support.arrays import as_floats, default_float, is_integer, is_traced
from jaxmdp._src.support.checks import (
    MOST_STEPS,
    ConvergenceError,
    check_count,
    check_shape,
    has_failed,
    poison,
    require,
)
from jaxmdp._src.support.derivatives import undifferentiable_at, with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64, rarely
from jaxmdp._src.support.reductions import all_of, any_of
from jaxmdp._src.support.staging import LEAST_STEP_WORK
from jaxmdp._src.support.types import (
    ActionMask,
    Flag,
    Input,
    PerAction,
    PerState,
    Policy,
    Scalar,
    StateMask,
    pytree,
    static,
)

TO_BE_FOUND: Any = object()
"""In place of a policy, for a function that chooses the actions itself."""


@pytree
class Problem:
    """`read` makes one outside `jit`. Inside, `prepare` gives one that is safe to compute with."""

    model: Model
    discount: Discount
    policy: Any
    horizon: int | None = static(default=None)
    is_timed: bool = static(default=False)
    """Whether the policy has a time axis."""
    temperature: Scalar | None = None
    final_values: PerState | None = None
    may_have_dead_ends: bool = static(default=True)
    is_softmax: bool = static(default=False)
    """Whether the policy came as a `Softmax`, so that its rows sum to 1 however it moves."""
    may_underflow: bool = static(default=False)
    """Whether γ may be 1 while some probability is too small for float32."""
    valid: Any = None
    """Whether the traced arguments passed their checks. `prepare` fills in this and the next."""
    lost_actions: ActionMask | None = None

    @classmethod
    def read(
        cls,
        model: Model,
        gamma: Input,
        policy: Input,
        horizon: int | None = None,
        temperature: Input = None,
        final_values: Input = None,
        *,
        needs_actions: bool = False,
    ) -> "Problem":
        """Check the shapes, and raise for any bad value that is concrete."""
        check_model(model, needs_actions=needs_actions or policy is TO_BE_FOUND)
        horizon = None if horizon is None else check_count(horizon, "horizon", 0, MOST_STEPS)
        discount = read_gamma(gamma)
        may_be_one = discount.near_one and (is_traced(discount) or discount.complement == 0)
        is_endless, is_softmax = bool(may_be_one) and horizon is None, isinstance(policy, Softmax)
        policy, is_timed = (
            (None, False)
            if policy is TO_BE_FOUND
            else read_policy(model, policy, horizon, keep_tiny=is_endless)
        )
        if temperature is not None:
            temperature = read_positive(temperature, "temperature")
        if final_values is not None:
            if horizon is None:
                raise ValueError("final_values are those at the horizon, so pass a horizon too.")
            final_values = read_values(model, final_values, "final_values")
        cast = in_default_float(model)
        may_underflow = is_endless and (
            model.may_underflow or cast.may_underflow or may_have_tiny_entry(policy)
        )
        options = temperature, final_values, model.may_have_dead_ends, is_softmax, may_underflow
        return cls(cast, discount, policy, horizon, is_timed, *options)

    def horizon_work(self, *_: Any) -> int:
        """The transitions that a call visits. A long one runs in stages, and can be interrupted."""
        return (self.horizon or 0) * max(self.model.kernel.size, LEAST_STEP_WORK)

    def prepare(self) -> "Problem":
        """The first step of every jitted function."""
        if self.is_timed:
            policy, each_valid = jax.vmap(standardize, (None, 0))(self.model, self.policy)
            valid = all_of(each_valid)
        else:
            policy, valid = standardize(self.model, self.policy)
        valid &= self.model.is_valid & self.discount.is_valid
        if (temperature := self.temperature) is not None:
            valid &= temperature > 0
            temperature = poison(temperature, temperature > 0)
        if self.final_values is not None:
            valid &= all_of(jnp.isfinite(self.final_values))
        lost = lost_actions(self.model, self.policy) if self.may_underflow else None
        prepared = replace(self, discount=self.discount.checked(), temperature=temperature)
        return replace(prepared, policy=policy, valid=valid, lost_actions=lost)

    @property
    def bellman(self) -> Bellman:
        model = self.model
        masks = model.action_mask, model.terminal
        return Bellman(model.kernel, model.parts.rewards, self.discount, *masks, self.temperature)

    @property
    def dead_ends(self) -> StateMask | None:
        return self.model.dead_ends if self.may_have_dead_ends else None

    @property
    def last_values(self) -> PerState:
        """What each state is worth at the horizon."""
        given = jnp.zeros(self.model.num_states) if self.final_values is None else self.final_values
        return jnp.where(self.model.terminal, 0, given)

    @cached_property
    def system(self) -> System:
        legal = self.model.action_mask
        system = undiscounted.system_of(self.model.kernel, self.policy, self.discount)
        if system.recurrent is None or is_integer(self.policy):
            return replace(system, legal=legal)
        exits = legal & undiscounted.upsetting_actions(system, self.model.parts.rewards)
        if self.is_softmax:  # No small change revives an action, or mends a value of −inf.
            exits &= (self.policy > 0) & (self.rewards == 0)[:, None]
        return replace(system, legal=legal, exits=exits)

    @cached_property
    def probabilities(self) -> PerAction:
        return probabilities_of(self.model, self.policy)

    def underflow(self, policy: Policy | None = None) -> Underflow:
        """The moves of this policy or another, if `may_underflow`."""
        assert self.lost_actions is not None
        table = probabilities_of(self.model, self.policy if policy is None else policy)
        return lax.stop_gradient(Underflow(self.model.kernel, table, self.lost_actions))

    def is_exact_at_one(self, test: Callable[[], Flag]) -> Flag | bool:
        """Whether γ is below 1, or else a `test` shows that underflow does no harm."""
        return not self.may_underflow or undiscounted.only_at_one(self.discount, test, True)

    def ends_as_it_seems(self, doomed: StateMask) -> Flag | bool:
        recurrent, rewards = self.system.excluded, self.model.parts.rewards
        return self.is_exact_at_one(
            lambda: self.underflow().spares_totals(recurrent, doomed, rewards)
        )

    @cached_property
    def rewards(self) -> PerState:
        """The expected reward of each state under the policy."""
        return self.bellman.earned(self.model.parts.rewards, self.policy)

    @cached_property
    def pays_for_ever(self) -> StateMask:
        """At γ = 1, the recurrent states that have a reward."""
        return self.system.excluded & (self.rewards != 0)

    @cached_property
    def _fate(self) -> tuple[StateMask, ActionMask, Flag] | tuple[None, None, bool]:
        if not (self.may_have_dead_ends or self.discount.near_one):
            return None, None, True
        model, epsilon = self.model, _epsilon()
        pits = model.dead_ends | self.pays_for_ever
        arguments = self.system, self.rewards, model.dead_ends, model.terminal, epsilon
        sound = pits, jnp.zeros(model.kernel.shape, bool), jnp.bool_(True)
        return rarely(any_of(pits), undiscounted.fate, *arguments, otherwise=sound)

    @property
    def ruin(self) -> tuple[StateMask, ActionMask] | tuple[None, None]:
        """The states that are worth −inf under the policy, and the actions that are."""
        return self._fate[:2]  # type: ignore[return-value]

    @cached_property
    def has_values(self) -> Flag | bool:
        doomed, _, is_bounded = self._fate
        return doomed is None or is_bounded & self.ends_as_it_seems(doomed)

    def visited_for_ever(self, starts: StateMask) -> StateMask:
        return undiscounted.visited_for_ever(self.system, self.rewards, starts)

    def has_finite_visits(self, starts: StateMask) -> Flag:
        return ~self.visited_for_ever(starts).any() & self.ends_as_it_seems(self.pays_for_ever)

    def finite_values(self) -> PerState:
        """V, with 0 in place of −inf."""
        (doomed, risky), rewards = self.ruin, self.rewards
        if doomed is not None and risky is not None and not is_integer(self.policy):
            jumps = risky & self.model.action_mask & ~doomed[:, None]
            policy = undifferentiable_at(jumps, self.policy)
            rewards = self.bellman.earned(self.model.parts.rewards, policy)
        if self.is_softmax:
            values, factors = solve_and_keep(
                *lax.stop_gradient((self.system, rewards)), may_cancel=False
            )
            values = with_derivative(values, self._correction(values, factors))
        else:
            values = solve(self.system, rewards, may_cancel=False)
        # A failure has to reach the solve, or its gradient would be a plausible zero.
        has_values, terminal = self.has_values, self.model.terminal
        is_zero = terminal if doomed is None else terminal | (doomed & has_values)
        return self.finish(jnp.where(is_zero, 0, values), has_values)

    def _correction(self, baseline: PerState, factors: Any) -> PerState:
        """V − `baseline`, by the performance difference lemma (Kakade and Langford, 2002).

        It has every derivative of V. Those in the policy hold advantages, and no large values.
        """
        bellman = self.bellman
        precise = in_float64(Bellman.advantages, bellman, baseline)
        advantages = with_derivative(precise, bellman.lookahead(baseline))
        return solve(self.system, bellman.earned(advantages, self.policy), factors=factors)

    def values(self) -> PerState:
        return minus_infinity(self.ruin[0], self.finite_values())

    def finish(self, result: Array, valid: Flag | bool = True) -> Array:
        """`result`, or NaN throughout if it or its input is bad."""
        return poison(result, self.valid & valid & all_of(jnp.isfinite(result)))

    def verified(self, result: Array, *, visits_from: Input = None) -> Array:
        """`result`, unless it is concrete and NaN: then the error that says why.

        If the result counts visits rather than rewards, `visits_from` is where they start.
        """
        if has_failed(result):
            raise self.failure(visits_from)
        return result

    def failure(self, visits_from: Input = None) -> ValueError:
        if (error := self.underflow_failure() or self.endless_failure(visits_from)) is not None:
            return error
        if visits_from is None and self.model.is_valid and self.model.dead_ends.any():
            return no_survivor(self.model)
        return numerical_failure(self.model)

    def underflow_failure(self) -> ConvergenceError | None:
        if not (self.may_underflow and self.model.is_valid and _has_underflow(self)):
            return None
        return ConvergenceError(
            "The long run may depend on transitions or actions with probabilities below 1e-38, "
            "which float32 cannot hold. Build the model in float64, after "
            "jax.config.update('jax_enable_x64', True), or use a gamma below 1. If they cannot "
            "happen, give them the probability 0 or the logit -inf."
        )

    def endless_failure(self, visits_from: Input = None) -> ConvergenceError | None:
        if self.discount.complement > 0 or self.horizon is not None or not self.model.is_valid:
            return None
        endless = np.asarray(_endless(self, visits_from))
        total = "the total reward has" if visits_from is None else "its expected visits have"
        return never_ends(self.model, int(endless.argmax()), total) if any_of(endless) else None


def _epsilon() -> Any:
    return np.finfo(default_float()).eps


def read_values(model: Model, values: Input, name: str, *, may_be_ruined: bool = False) -> Any:
    array = as_floats(aligned(values, name, model.labels, "S"), name)
    check_shape(array, name, (model.num_states,))
    require(
        (array if may_be_ruined else abs(array)) < np.inf,
        lambda s: (
            f"{name} must be finite, but it is {array[s]} at {model.labels.state(s)}."
            + " In place of -inf, give a large penalty, such as -1e9." * bool(array[s] == -np.inf)
        ),
        array,
    )
    return array


def never_ends(model: Model, state: int, total: str) -> ConvergenceError:
    return ConvergenceError(
        f"At gamma = 1, {model.labels.state(state)} never ends: once there, the process returns "
        f"to it for ever, so {total} no finite value. Use gamma < 1, pass a horizon, mark where "
        "episodes end as terminal, or use jaxmdp.average_reward for the reward per step."
    )


def no_survivor(model: Model) -> ConvergenceError:
    state = model.labels.state(int(np.asarray(model.dead_ends).argmax()))
    return ConvergenceError(
        f"No state has a finite value: each may lead to a dead end, such as {state}, whose every "
        "reward is -inf. Give some state a way to avoid them, or make their rewards finite."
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
def _has_underflow(problem: Problem) -> Flag:
    every_action = even_over(problem.model.action_mask) if problem.policy is None else None
    return problem.prepare().underflow(every_action).has_occurred()


@entry_point
def _endless(problem: Problem, visits_from: PerState | None) -> StateMask:
    problem = problem.prepare()
    if visits_from is not None:
        return problem.visited_for_ever(visits_from > 0)
    unbounded = undiscounted.not_falling(problem.system, problem.rewards, _epsilon())
    return jnp.where(any_of(unbounded), unbounded, problem.pays_for_ever & ~problem.has_values)
