"""Each public function beside the plain JAX that it replaces."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmdp as jm
from experiments.benchmark import models, plain

HORIZON = 50
_BUDGET = 10.0
_ADAM = optax.adam(0.1)
_GAMMAS = models.gamma_grid(16)
_plain_sweep = jax.vmap(plain.values, (None, None, 0, None))


class Pair(NamedTuple):
    ours: Callable
    """Takes (model, γ, policy)."""
    theirs: Callable
    """Takes (P, r, γ, policy)."""
    uses: tuple[str, ...] = ("gammas", "policies")
    solves: int = 1
    """About how many linear solves it costs, which limits the batches that are tried."""
    agreement: float = 0.0
    """The relative difference allowed beyond rounding, for a sampled answer."""
    unfit: tuple[str, ...] = ()
    """The kinds of model on which the plain version is wrong."""
    is_traceable: bool = True


def finite(function):
    return partial(function, horizon=HORIZON)


def optimal_values(mdp, gamma, _, **options):
    return jm.solve(mdp, gamma, **options).values


def gradient_in(part, function):
    """The gradient of `function(model, γ, policy)` in the model's rewards or transitions."""

    def gradient(mdp, *rest):
        return jax.grad(lambda x: function(mdp.replace(**{part: x}), *rest))(getattr(mdp, part))

    return gradient


def entropy_gradient(occupancy, position):
    return jax.grad(lambda *given: jax.scipy.special.entr(occupancy(*given)).sum(), position)


def keyed(function, **options):
    return lambda *given: function(jax.random.key(0), *given, **options)


def by_time(rewards):
    return jnp.tile(rewards.ravel(), (HORIZON, 1))


def cost(rewards):
    """The first action costs 1."""
    return np.zeros(rewards.shape) + np.eye(1, rewards.shape[1])


def episode(key, mdp, policy):
    return jm.rollout(key, mdp, policy, horizon=1000, start=mdp.num_states - 1).rewards


EVALUATION = {
    "values": Pair(jm.values, plain.values),
    "evaluate": Pair(lambda *given: jm.evaluate(*given).values, plain.values),
    "occupancy": Pair(jm.occupancy, plain.occupancy),
    "advantages": Pair(jm.advantages, plain.advantages),
    "action values": Pair(
        jm.action_values, lambda *given: plain.advantages(*given) + plain.values(*given)[:, None]
    ),
    "successor matrix": Pair(jm.successor_matrix, plain.successor_matrix, solves=4),
    "average reward": Pair(
        lambda mdp, _, policy: jm.average_reward(mdp, policy).bias,
        plain.bias,
        ("policies",),
        solves=2,
        unfit=("multichain", "episodic"),
    ),
    "induced chain": Pair(
        lambda mdp, _, policy: jm.induced_mrp(mdp, policy).transitions,
        lambda transitions, rewards, _, policy: plain.chain(transitions, rewards, policy)[0],
        ("policies",),
    ),
    "backup": Pair(lambda m, g, policy: jm.backup(m, g, m.rewards[:, 0], policy), plain.backup),
    "finite values": Pair(finite(jm.values), finite(plain.finite_values)),
    "distributions": Pair(
        lambda mdp, _, policy: finite(jm.state_distribution)(mdp, policy),
        finite(plain.state_distribution),
        ("policies",),
    ),
    "returns": Pair(
        lambda mdp, gamma, _: jm.returns(by_time(mdp.rewards), gamma),
        lambda _, rewards, gamma, __: plain.returns(by_time(rewards), gamma),
        ("gammas",),
    ),
    "first return": Pair(
        lambda mdp, gamma, _: jm.discounted_return(by_time(mdp.rewards), gamma),
        lambda _, rewards, gamma, __: gamma ** jnp.arange(HORIZON) @ by_time(rewards),
        ("gammas",),
    ),
    "sweep": Pair(
        lambda mdp, _, policy: jm.sweep(mdp, _GAMMAS, policy),
        lambda transitions, rewards, _, policy: _plain_sweep(transitions, rewards, _GAMMAS, policy),
        ("policies",),
        solves=len(_GAMMAS),
    ),
    "softmax": Pair(
        lambda mdp, _, logits: jm.softmax_policy(mdp, logits),
        lambda *given: jax.nn.softmax(given[-1]),
        ("policies",),
    ),
    "policy of occupancy": Pair(
        lambda *given: jm.policy_from_occupancy(given[-1]),
        lambda *given: given[-1] / given[-1].sum(axis=1, keepdims=True),
        ("policies",),
    ),
}

DERIVATIVES = {
    "policy gradient": Pair(jax.grad(jm.expected_return, 2), jax.grad(plain.expected_return, 3)),
    "gamma gradient": Pair(jax.grad(jm.expected_return, 1), jax.grad(plain.expected_return, 2)),
    "reward gradient": Pair(
        gradient_in("rewards", jm.expected_return), jax.grad(plain.expected_return, 1)
    ),
    "transition gradient": Pair(
        gradient_in("transitions", jm.expected_return), jax.grad(plain.expected_return), solves=20
    ),
    "entropy gradient": Pair(
        entropy_gradient(jm.occupancy, 2), entropy_gradient(plain.occupancy, 3)
    ),
    "finite gradient": Pair(
        jax.grad(finite(jm.expected_return), 2),
        jax.grad(lambda *given: finite(plain.finite_values)(*given).mean(), 3),
        solves=20,
    ),
    "optimum gradient": Pair(
        jax.grad(lambda *given: optimal_values(*given).mean(), 1),
        jax.grad(plain.optimal_return, 2),
        ("gammas",),
        solves=20,
    ),
}

CONTROL = {
    "optimal backup": Pair(
        lambda m, g, _: jm.optimal_backup(m, g, m.rewards[:, 0]), plain.optimal_backup, ("gammas",)
    ),
    "hard solve": Pair(optimal_values, plain.policy_iteration, ("gammas",), 20),
    "soft solve": Pair(
        partial(optimal_values, temperature=1.0), plain.soft_policy_iteration, ("gammas",), 20
    ),
    "finite solve": Pair(finite(optimal_values), finite(plain.backward_induction), ("gammas",), 20),
    "average solve": Pair(
        lambda mdp, *_: jm.solve_average(mdp).gain,
        plain.best_gain,
        (),
        solves=20,
        unfit=("slow", "multichain", "episodic"),
    ),
    "Adam": Pair(
        lambda m, g, _: jm.optimize_policy(m, g, steps=HORIZON, optimizer=_ADAM).value,
        partial(plain.ascend, steps=HORIZON, optimizer=_ADAM),
        ("gammas",),
        solves=HORIZON,
        agreement=1e-5,
    ),
    "constrained": Pair(
        lambda m, g, _: jm.solve_constrained(m, g, [cost(m.rewards)], [_BUDGET]).expected_return,
        lambda p, r, g, _: plain.constrained_return(p, r, g, cost(r), _BUDGET),
        is_traceable=False,
    ),
}

SAMPLING = {
    "rollout": Pair(
        keyed(lambda key, m, _, policy: episode(key, m, policy)),
        keyed(plain.rollout, horizon=1000),
        ("policies",),
        solves=20,
        agreement=2,
    ),
    "Monte Carlo": Pair(
        keyed(lambda *given: finite(jm.monte_carlo)(*given, episodes=10).values),
        keyed(plain.monte_carlo, count=10, horizon=HORIZON),
        ("policies",),
        solves=20,
        agreement=1,
    ),
    "sampled occupancy": Pair(
        keyed(jm.sample_occupancy, episodes=1000, horizon=HORIZON),
        keyed(plain.sample_occupancy, count=1000, horizon=HORIZON),
        ("policies",),
        solves=20,
        agreement=1,
    ),
}

PAIRS = EVALUATION | DERIVATIVES | CONTROL | SAMPLING
