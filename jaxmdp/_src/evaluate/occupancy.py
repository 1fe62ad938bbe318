"""Where a policy spends its time."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.evaluate.horizon import distributions, occupancy_within
from jaxmdp._src.linear import Discount, solve
from jaxmdp._src.linear.inverse import inverse
from jaxmdp._src.model import MDP, Model
from jaxmdp._src.support.arrays import default_float, is_traced
from jaxmdp._src.support.checks import check_count, check_fits
from jaxmdp._src.support.derivatives import is_zero, with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.types import Input, Matrix, PerAction, PerState


def state_occupancy(
    model: Model,
    gamma: Input,
    policy: Input = None,
    *,
    normalize: bool = True,
    horizon: int | None = None,
) -> PerState:
    """ρ(s) = (1 − γ) Σ_t γ^t Pr(s_t = s), from the model's initial distribution.

    Args:
        model: an `MRP` or an `MDP`.
        gamma: the discount factor, from 0 to 1.
        policy: probabilities (S, A), a `Softmax` or actions (S,). An MRP takes none.
        normalize: if false, drop the factor 1 − γ, which gives expected discounted visits. Only
            these exist at γ = 1, where the states in which episodes end count none.
        horizon: sum only this many terms. Normalising then divides by the sum of their weights.

    Returns:
        ρ, of shape (S,).

    Raises:
        ValueError: if an argument is out of range, or the policy takes a masked action.
        ConvergenceError: if, at γ = 1, some state is visited for ever.

    Example:
        >>> import jaxmdp as jm
        >>> jm.state_occupancy(jm.MRP([[0, 1], [0, 1]], [0, 0], initial=0), 0.75).tolist()
        [0.25, 0.75]
    """
    problem = Problem.read(model, gamma, policy, horizon)
    check_normalizable(problem, normalize)
    return problem.verified(_state_occupancy(problem, bool(normalize)), visits_from=model.initial)


def occupancy(
    mdp: MDP, gamma: Input, policy: Input, *, normalize: bool = True, horizon: int | None = None
) -> PerAction:
    """ρ(s, a) = ρ(s) π(a | s).

    Args:
        mdp: the model.
        gamma: the discount factor, from 0 to 1.
        policy: probabilities (S, A), a `Softmax` or actions (S,).
        normalize: if false, drop the factor 1 − γ, which gives expected discounted visits. Only
            these exist at γ = 1, where the states in which episodes end count none.
        horizon: sum only this many terms. Normalising then divides by the sum of their weights.

    Returns:
        ρ, of shape (S, A). A terminal state's mass is spread evenly over its legal actions.

    Raises:
        ValueError: if an argument is out of range, or the policy takes a masked action.
        ConvergenceError: if, at γ = 1, some state is visited for ever.

    Example:
        >>> import jaxmdp as jm
        >>> jm.occupancy(jm.MDP([[[1.0]] * 2], [0]), 0.5, [[0.25, 0.75]]).tolist()
        [[0.25, 0.75]]
    """
    problem = Problem.read(mdp, gamma, policy, horizon, needs_actions=True)
    check_normalizable(problem, normalize)
    return problem.verified(exact_occupancy(problem, bool(normalize)), visits_from=mdp.initial)


def state_distribution(model: Model, policy: Input = None, *, horizon: int) -> Float[Array, "T S"]:
    """Pr(s_t = s) for t from 0 to `horizon` − 1, from the model's initial distribution.

    Args:
        model: an `MRP` or an `MDP`.
        policy: probabilities (S, A) or integer actions (S,), with time first if it changes.
        horizon: the number of time steps.

    Returns:
        An array of shape (horizon, S).

    Raises:
        ValueError: if an argument is out of range, or the policy takes a masked action.

    Example:
        >>> import jaxmdp as jm
        >>> jm.state_distribution(jm.MRP([[0, 1], [1, 0]], [0, 0], initial=0), horizon=2).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    problem = Problem.read(model, 0.0, policy, check_count(horizon, "horizon"))
    check_fits("The distributions", (horizon, model.num_states), 8, "Use a shorter horizon.")
    return problem.verified(_distributions(problem))


def successor_matrix(model: Model, gamma: Input, policy: Input = None) -> Matrix:
    """M = (I − γP)⁻¹, whose row s holds the expected discounted visits from s.

    Args:
        model: an `MRP` or an `MDP`.
        gamma: the discount factor, from 0 to 1.
        policy: probabilities (S, A), a `Softmax` or actions (S,). An MRP takes none.

    Returns:
        M, a dense array of shape (S, S).

    Raises:
        ValueError: if an argument is out of range, or the policy takes a masked action.
        ConvergenceError: if, at γ = 1, some state is visited for ever.

    Example:
        >>> import jaxmdp as jm
        >>> jm.successor_matrix(jm.MRP([[0, 1], [0, 1]], [0, 0]), 0.5).tolist()
        [[1.0, 1.0], [0.0, 2.0]]
    """
    problem = Problem.read(model, gamma, policy)
    advice = "For one row use state_occupancy(..., normalize=False), and for one column use values."
    check_fits("A successor matrix", (model.num_states,) * 2, default_float().itemsize, advice)
    return problem.verified(_successor_matrix(problem), visits_from=np.ones(model.num_states))


def check_normalizable(problem: Problem, normalize: bool) -> None:
    if not normalize:
        return
    if problem.horizon == 0:
        raise ValueError("An occupancy over a horizon of 0 cannot be normalised.")
    complement = problem.discount.complement
    if problem.horizon is None and not is_traced(complement) and complement == 0:
        raise ValueError(
            "Normalised occupancy is undefined at gamma = 1. Pass normalize=False for expected "
            "visits, or use jaxmdp.average_reward for the long-run distribution."
        )


def _nonnegative(visits: Array) -> Array:
    """Rounding may leave −1e-17 where the answer is 0, which would break a logarithm."""
    return with_derivative(jnp.maximum(visits, 0), visits)


def _visits(problem: Problem, normalize: bool) -> PerState:
    initial, discount = problem.model.initial, problem.discount
    visits = _nonnegative(solve(problem.system, initial, transpose=True))
    if normalize:
        return problem.finish(discount.complement * visits, ~discount.is_one)
    return problem.finish(visits, problem.has_finite_visits(initial > 0))


def _conserved(problem: Problem, occupancy: Array, normalize: bool) -> Array:
    """`occupancy`, with a derivative that knows that a softmax cannot change its total.

    The term added is always 0. In reverse mode it takes the mean from the cotangent, whose values
    under the policy would otherwise be too large for float32 to tell their differences.
    """
    if not problem.is_softmax:
        return occupancy
    model, discount = problem.model, problem.discount
    row_sums = model.kernel.expect(jnp.ones(model.num_states))
    excess = row_sums - lax.stop_gradient(row_sums)
    excess = excess if occupancy.ndim == 2 else (problem.probabilities * excess).sum(axis=1)
    complement = jnp.where(discount.is_one, 1, discount.complement)
    total = model.initial.sum() / (1 if normalize else complement)
    total += discount.gamma * (occupancy * excess).sum() / complement
    shares = lax.stop_gradient(jnp.where(discount.is_one, 0, occupancy / total))
    return _unless_gamma_moves(occupancy, occupancy + shares * (total - occupancy.sum()), discount)


@jax.custom_jvp
def _unless_gamma_moves(plain: Array, conserved: Array, discount: Discount) -> Array:
    """γ changes the total by 1 / (1 − γ)², whose rounding would swamp the transient states."""
    return plain


@partial(_unless_gamma_moves.defjvp, symbolic_zeros=True)
def _unless_gamma_moves_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    change = tangents[1] if is_zero(tangents[2].given) else tangents[0]
    return _unless_gamma_moves(*primals), jnp.zeros_like(primals[0]) if is_zero(change) else change


@entry_point(static_argnames="normalize", work=Problem.horizon_work)
def _state_occupancy(problem: Problem, normalize: bool) -> PerState:
    if problem.horizon is not None:
        return occupancy_within(problem.prepare(), normalize).sum(axis=1)
    problem = problem.prepare()
    return _conserved(problem, _visits(problem, normalize), normalize)


@entry_point(static_argnames="normalize", work=Problem.horizon_work)
def exact_occupancy(problem: Problem, normalize: bool) -> PerAction:
    if problem.horizon is not None:
        return occupancy_within(problem.prepare(), normalize)
    problem = problem.prepare()
    table = _visits(problem, normalize)[:, None] * problem.probabilities
    return problem.finish(_conserved(problem, table, normalize))


@entry_point(work=Problem.horizon_work)
def _distributions(problem: Problem) -> Float[Array, "T S"]:
    return distributions(problem.prepare())


@entry_point
def _successor_matrix(problem: Problem) -> Matrix:
    problem, num_states = problem.prepare(), problem.model.num_states
    ends = problem.has_finite_visits(jnp.ones(num_states, bool))
    return problem.finish(_nonnegative(inverse(problem.system)), ends)
