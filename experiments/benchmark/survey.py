"""A search for slow corners: each call, in each way that users make it, beside plain JAX."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxmdp as jm
from experiments.benchmark import models, plain
from experiments.benchmark.races import states
from experiments.benchmark.row import Row, compiled, jitted, ready

GAMMA, POLICY = 1, 2
"""Positions among the arguments of our calls."""


def dense(size, random):
    mdp = models.garnet(size, random)
    return mdp, mdp.transitions


def post_decision(size, random):
    after = random.integers(size, size=(size, 4))
    then = random.dirichlet(np.ones(size), size)
    return jm.MDP(jm.PostDecision(after, then), random.random((size, 4))), (after, then)


def kronecker(size, random):
    side = math.isqrt(size)
    factors = [random.dirichlet(np.ones(side), rows) for rows in (side, 4 * side)]
    return jm.MDP(jm.Kronecker(*factors), random.random((side**2, 4))), factors


class Call(NamedTuple):
    ours: Callable
    """Takes (model, γ, policy)."""
    theirs: Callable
    """Takes (P, r, γ, policy)."""
    varies: int = POLICY
    """The argument that `vmap` and `grad` act on."""
    for_gradient: Callable | None = None
    """Stands in for `theirs` under `grad`, if that holds a while loop."""
    is_sampled: bool = False
    """Then there is no gradient, and only the means of the answers are compared."""
    model: Callable = dense


def optimum(mdp, gamma, _, **options):
    return jm.solve(mdp, gamma, **options).values


def entropic_values(transitions, rewards, gamma, policy):
    return plain.values(transitions, rewards - jnp.log(policy), gamma, policy)


@jax.jit
def first_steps(policy):
    """A key, and 1,000 states and actions."""
    here = jnp.arange(1000) % len(policy)
    return jax.random.key(0), here, policy.argmax(axis=1)[here]


def step(mdp, _, policy):
    key, here, actions = first_steps(policy)
    return jm.step(key, mdp, here, actions).next_state


def plain_step(transitions, rewards, _, policy):
    key, here, actions = first_steps(policy)
    return plain.draw(key, transitions[here, actions].cumsum(axis=1))


def trajectories(mdp, _, policy):
    return jm.trajectories(jax.random.key(0), mdp, policy, steps=50, batch=100).rewards


def plain_trajectories(transitions, rewards, _, policy):
    starts = jnp.arange(100) % len(rewards)
    return plain.sampled_rewards(jax.random.key(0), transitions, rewards, policy, starts, 50)


def plain_gain(transitions, rewards, _, policy):
    shares = plain.stationary_distribution(transitions, rewards, _, policy)
    return jnp.full_like(shares, shares @ (policy * rewards).sum(axis=1))


def plain_kronecker(factors, rewards, *rest):
    return plain.values(jnp.kron(*factors).reshape(*rewards.shape, -1), rewards, *rest)


CALLS = {
    "values": Call(jm.values, plain.values),
    "evaluate": Call(lambda *given: jm.evaluate(*given).values, plain.values),
    "occupancy": Call(jm.occupancy, plain.occupancy),
    "Softmax": Call(
        lambda mdp, gamma, logits: jm.values(mdp, gamma, jm.Softmax(logits)),
        lambda *given: plain.values(*given[:3], jax.nn.softmax(given[3])),
    ),
    "temperature": Call(partial(jm.values, temperature=1.0), entropic_values),
    "horizon": Call(partial(jm.values, horizon=50), partial(plain.finite_values, horizon=50)),
    "expect": Call(lambda m, _, x: jm.expect(m, x), lambda p, r, _, x: p @ x),
    "push": Call(lambda m, _, x: jm.push(m, x), lambda p, r, _, x: jnp.tensordot(x, p)),
    "stationary_distribution": Call(
        lambda mdp, _, policy: jm.stationary_distribution(mdp, policy),
        plain.stationary_distribution,
    ),
    "average_reward": Call(lambda m, _, policy: jm.average_reward(m, policy).gain, plain_gain),
    "solve": Call(optimum, plain.optimal_values, GAMMA, plain.differentiable_optimum),
    "soft solve": Call(
        partial(optimum, temperature=1.0),
        plain.soft_values,
        GAMMA,
        plain.differentiable_soft_values,
    ),
    "PostDecision": Call(
        jm.values, lambda p, *rest: plain.values(p[1][p[0]], *rest), model=post_decision
    ),
    "Kronecker": Call(jm.values, plain_kronecker, model=kronecker),
    "step": Call(step, plain_step, is_sampled=True),
    "trajectories": Call(trajectories, plain_trajectories, is_sampled=True),
}


def transformed(function, mode, position, count):
    """`function` of `count` arguments, with `mode` applied to the one at `position`."""
    if mode == "vmap":
        return jax.vmap(function, tuple(0 if i == position else None for i in range(count)))
    if mode != "grad":
        return function

    def loss(*given):
        # The policy goes through a softmax, so that its rows keep their sums.
        return (function(*given[:-1], jax.nn.softmax(given[-1])) ** 2).mean()

    return jax.grad(loss, position)


def averaged(call):
    def run():
        samples = jax.block_until_ready(call())
        return lambda: np.mean(samples)

    return run


def survey(name, size, draw):
    call, size = CALLS[name], draw.size(size)
    if jax.default_backend() != "cpu":  # Or a plain float32 product would keep only three digits.
        jax.config.update("jax_default_matmul_precision", "highest")
    for bits in (32, 64):
        jax.config.update("jax_enable_x64", bits == 64)
        mdp, transitions = call.model(size, draw.random)
        policies = jnp.asarray(models.policies(mdp, 8, draw.random))
        arrays = jax.device_put((transitions, mdp.rewards))
        for mode in ("eager", "jit", "vmap", *["grad"] * (not call.is_sampled)):
            batched = call.varies if mode == "vmap" else None
            gamma = np.linspace(0.5, 0.99, 8) if batched == GAMMA else 0.99
            rest = gamma, policies if batched == POLICY else policies[0]
            theirs = (mode == "grad" and call.for_gradient) or call.theirs
            theirs = transformed(theirs, mode, call.varies + 1, 4)
            ours = transformed(call.ours, mode, call.varies, 3)
            ours = (partial if mode == "eager" else jitted)(ours, mdp, *rest)
            rival = compiled(theirs, *arrays, *rest)
            if mode == "eager":  # The peer keeps its jit, or each call would trace its loops again.
                rival = ready(jax.jit(theirs), *arrays, *rest)
                jax.block_until_ready(rival.prepare()())
            # Plain float32 loses most digits of a gradient, whose terms cancel.
            floor = {32: 1e-2, 64: 1e-9}[bits] * (mode == "grad")
            rtol = {32: 1e-3, 64: 2e-6}[bits]
            if call.is_sampled:
                prepare, ours, rtol = rival.prepare, averaged(ours), 0.1
                rival.prepare = lambda prepare=prepare: averaged(prepare())
            yield Row(states(mdp), ours, {"plain": rival}, rtol, floor, column=f"{mode}, {bits}")


ROWS = {
    f"{name}, {label}": partial(survey, name, size)
    for name in CALLS
    for label, size in {"small": 16, "large": 900}.items()
}
