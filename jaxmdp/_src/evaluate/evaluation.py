"""Policy evaluation by a method of the caller's choice, with a bound on the true error."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxmdp._src.bellman.dead_ends import minus_infinity
from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.bellman.stopping import Stopping
from jaxmdp._src.evaluate.iteration import STEP_LIMITS, iterate
from jaxmdp._src.linear.factors import factoring_chunk
from jaxmdp._src.model import Model
from jaxmdp._src.support.checks import (
    MOST_STEPS,
    check_choice,
    check_count,
    check_fits,
    has_failed,
    poison,
)
from jaxmdp._src.support.derivatives import undifferentiable_at, with_derivative
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.float64 import in_float64
from jaxmdp._src.support.summary import result
from jaxmdp._src.support.types import Count, Flag, Input, PerState, Scalar


@result(values="S", history=None)
class Evaluation(NamedTuple):
    """The result of `evaluate`.

    Attributes:
        values: V(s), or −inf where the policy risks a dead end.
        error_bound: never below the largest true error of the finite `values`.
        converged: false if `max_steps` ran out.
        steps: how many the method took.
        history: the largest change in any value at each of the first steps, and NaN for steps
            that were not taken.

    Example:
        >>> import jaxmdp as jm
        >>> bool(jm.evaluate(jm.MRP([[1.0]], [1]), 0.5).error_bound < 1e-5)
        True
    """

    values: PerState
    error_bound: Scalar
    converged: Flag
    steps: Count
    history: Float[Array, "history"]


def evaluate(
    model: Model,
    gamma: Input,
    policy: Input = None,
    *,
    method: str = "auto",
    tol: Input = None,
    max_steps: Input = None,
    history: int = 0,
) -> Evaluation:
    """Solve V = r + γPV, and say how far the answer can be from the truth.

    Whatever the method, the derivatives of converged `values` are those of the exact solution.

    Args:
        model: an `MRP` or an `MDP`.
        gamma: the discount factor, from 0 to 1.
        policy: probabilities (S, A), a `Softmax` or actions (S,). An MRP takes none.
        method: what one step is. "auto" is the solve that `values` uses, "direct" a dense LU solve,
            "iterative" one plain backup from zero, and "krylov" a round of BiCGSTAB, each twice as
            long as the last.
        tol: the largest absolute error allowed. By default each value is accurate on its own scale.
        max_steps: if these run out, the last iterate comes back with `converged` false, and its
            derivatives are NaN.
        history: for how many steps to record the change, up to 10⁸.

    Returns:
        An `Evaluation`.

    Raises:
        ValueError: if an argument is out of range, or the policy takes a masked action.
        ConvergenceError: as for `values`, or if `tol` is finer than rounding allows.

    Example:
        >>> import jaxmdp as jm
        >>> result = jm.evaluate(jm.MRP([[1.0]], [1]), 0.5, method="iterative", history=3)
        >>> result.history.tolist(), bool(result.converged)
        ([1.0, 0.5, 0.25], True)
    """
    check_choice(method, "method", STEP_LIMITS)
    problem = Problem.read(model, gamma, policy)
    if method == "direct" and not model.kernel.is_dense:
        check_fits("A dense matrix", (3, *(model.num_states,) * 2), 8, 'Use method="auto".')
    history = check_count(history, "history", 0, MOST_STEPS)
    stopping = Stopping.read(tol, max_steps, method)
    found, best_bound = _evaluate(problem, stopping, history)
    if has_failed(found.values):
        raise stopping.failure(best_bound, found.steps, STEP_LIMITS[method]) or problem.failure()
    return found


@entry_point(static_argnums=2)
def _evaluate(problem: Problem, stopping: Stopping, history: int) -> tuple[Evaluation, Scalar]:
    problem, doomed = (prepared := problem.prepare()), prepared.ruin[0]
    has_values, bellman = jnp.asarray(problem.has_values), problem.bellman
    if doomed is not None:
        doomed &= has_values
        bellman = bellman.confined(bellman.legal & ~doomed[:, None])
    chunk = factoring_chunk(problem.model.num_states) if stopping.method == "direct" else None
    arguments = bellman, problem.system, has_values, stopping, jnp.full(history, jnp.nan)
    *fields, usable = in_float64(iterate, *arguments, chunk=chunk)
    found = Evaluation(*fields)
    usable &= problem.valid & stopping.is_valid & jnp.isfinite(found.values).all()
    values = undifferentiable_at(
        ~found.converged, with_derivative(found.values, problem.finite_values())
    )
    checked = poison(found._replace(values=minus_infinity(doomed, values)), usable)
    return checked._replace(steps=found.steps), found.error_bound
