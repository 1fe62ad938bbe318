"""The few lines of JAX that a user would write instead of jaxmdp."""

import jax
import jax.numpy as jnp
from jax import lax


def chain(transitions, rewards, policy):
    return jnp.einsum("sa,sat->st", policy, transitions), (policy * rewards).sum(axis=1)


def mrp_values(transitions, rewards, gamma):
    return jnp.linalg.solve(jnp.eye(len(rewards)) - gamma * transitions, rewards)


def values(transitions, rewards, gamma, policy):
    return mrp_values(*chain(transitions, rewards, policy), gamma)


def expected_return(transitions, rewards, gamma, policy):
    return values(transitions, rewards, gamma, policy).mean()


def occupancy(transitions, rewards, gamma, policy):
    start = jnp.full(len(rewards), (1 - gamma) / len(rewards))
    return mrp_values(chain(transitions, rewards, policy)[0].T, start, gamma)[:, None] * policy


def advantages(transitions, rewards, gamma, policy):
    current = values(transitions, rewards, gamma, policy)
    return rewards + gamma * transitions @ current - current[:, None]


def successor_matrix(transitions, rewards, gamma, policy):
    return jnp.linalg.inv(jnp.eye(len(rewards)) - gamma * chain(transitions, rewards, policy)[0])


def backup(transitions, rewards, gamma, policy):
    return (policy * (rewards + gamma * (transitions @ rewards[:, 0]))).sum(axis=1)


def finite_values(transitions, rewards, gamma, policy, horizon):
    matrix, paid = chain(transitions, rewards, policy)
    return lax.fori_loop(0, horizon, lambda _, v: paid + gamma * (matrix @ v), jnp.zeros_like(paid))


def state_distribution(transitions, rewards, gamma, policy, horizon):
    matrix, paid = chain(transitions, rewards, policy)
    start = jnp.full_like(paid, 1 / len(paid))
    return lax.scan(lambda now, _: (now @ matrix, now), start, length=horizon)[1]


def backward_induction(transitions, rewards, gamma, _, horizon):
    def back_up(later, _):
        current = (rewards + gamma * (transitions @ later)).max(axis=1)
        return current, current

    return lax.scan(back_up, jnp.zeros(len(rewards)), length=horizon, reverse=True)[1]


def soft_policy_iteration(transitions, rewards, gamma, _):
    """At temperature 1."""

    def improve(state):
        log_policy = jax.nn.log_softmax(rewards + gamma * (transitions @ state[0]))
        current = values(transitions, rewards - log_policy, gamma, jnp.exp(log_policy))
        margin = jnp.finfo(current.dtype).eps ** 0.5 * jnp.abs(current).max()
        return current, jnp.abs(current - state[0]).max() > margin

    return lax.while_loop(lambda state: state[1], improve, (jnp.zeros(len(rewards)), True))[0]


def policy_iteration(transitions, rewards, gamma, _):
    states = jnp.arange(len(rewards))

    def improve(state):
        actions = state[0]
        current = mrp_values(transitions[states, actions], rewards[states, actions], gamma)
        table = rewards + gamma * (transitions @ current)
        margin = 16 * jnp.finfo(table.dtype).eps * jnp.abs(current).max()
        better = table.max(axis=1) > table[states, actions] + margin
        return jnp.where(better, table.argmax(axis=1), actions), current, better.any()

    start = rewards.argmax(axis=1), jnp.zeros(len(rewards)), True
    return lax.while_loop(lambda state: state[2], improve, start)[1]


def unrolled_soft_values(transitions, rewards, gamma, steps):
    """Soft value iteration at temperature 1, which reverse mode must store step by step."""

    def back_up(current, _):
        return jax.nn.logsumexp(rewards + gamma * (transitions @ current), axis=1), None

    return lax.scan(back_up, jnp.zeros(len(rewards)), length=steps)[0]
