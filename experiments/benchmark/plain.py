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


def policy_iteration(transitions, rewards, gamma):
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
