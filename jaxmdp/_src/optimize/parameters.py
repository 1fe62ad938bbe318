"""The parameters that `optimize_policy` begins from: a table, or those of a policy function."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree

from jaxmdp._src.bellman.problem import Problem
from jaxmdp._src.model import MDP
from jaxmdp._src.model.alignment import aligned
from jaxmdp._src.model.policy import Softmax, policy_shapes, softmax_of
from jaxmdp._src.support.arrays import as_floats, namespace, to_device
from jaxmdp._src.support.checks import check_shape, poison, require
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.snapshot import as_partial, snapshot
from jaxmdp._src.support.trees import partition
from jaxmdp._src.support.types import Input, PerAction


def read_table(params: Input, mdp: MDP, horizon: int | None, projected: bool) -> PerAction:
    """The first logits, or if `projected` the first probabilities. By default they are uniform."""
    shapes = policy_shapes(mdp.kernel.shape, horizon)
    if params is None or isinstance(params, Softmax):
        params = np.zeros(shapes[-1]) if params is None else params.logits
        if projected:
            return softmax_of(mdp, params, horizon)
    logits = as_floats(aligned(params, "params", mdp.labels, "SA", ".SA"), "params")
    hint = f"Without a policy function, they are the {'probabilities' if projected else 'logits'}."
    check_shape(logits, "params", *shapes, hint=hint)
    if projected:
        problem = Problem.read(mdp, 0.0, logits, horizon)
        return _as_probabilities(replace(problem, policy=logits))
    xp = namespace(logits, mdp.parts.legal)
    logits = xp.where(xp.broadcast_to(xp.asarray(mdp.parts.legal) > 0, logits.shape), logits, 0)
    valid = require(
        xp.isfinite(logits),
        lambda *i: (
            f"params is {logits[i]} for {mdp.labels.action(i[-1])} in {mdp.labels.state(i[-2])}. "
            "A logit must be finite, or no gradient could move it."
        ),
        about=logits,
    )
    return to_device(poison(logits, valid))


@entry_point
def _as_probabilities(problem: Problem) -> PerAction:
    problem = problem.prepare()
    return problem.finish(problem.probabilities)


def split_floats(params: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """The floats in `params`, and how to put back what else a network holds, such as functions."""
    floats, combine = partition(params, lambda x: not (callable(x) or isinstance(x, bool | str)))
    numbers = jax.tree.leaves(floats)
    if not numbers or not all(jnp.issubdtype(jnp.result_type(x), jnp.floating) for x in numbers):
        raise TypeError("A policy function needs params, a pytree of floats to begin from.")
    return floats, combine


def logits_function(policy: Callable, floats: PyTree, combine: Callable) -> Partial:
    """A snapshot of `policy`, as a function from its `floats` to an array of logits."""

    def logits_of(policy: Partial, floats: PyTree) -> PerAction:
        logits = policy(combine(floats))
        return jnp.asarray(logits.logits if isinstance(logits, Softmax) else logits, float)

    return snapshot(Partial(logits_of, as_partial(policy)), floats)
