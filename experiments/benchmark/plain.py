"""The few lines of JAX or SciPy that a user would write instead of jaxmdp."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.optimize import linprog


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


def optimal_backup(transitions, rewards, gamma, _):
    return (rewards + gamma * (transitions @ rewards[:, 0])).max(axis=1)


def optimal_return(transitions, rewards, gamma, _):
    """Differentiable, by the envelope theorem."""
    fixed = lax.stop_gradient((transitions, rewards, gamma))
    table = fixed[1] + fixed[2] * (fixed[0] @ policy_iteration(*fixed, None))
    return expected_return(
        transitions, rewards, gamma, jax.nn.one_hot(table.argmax(axis=1), table.shape[1])
    )


def gain_and_bias(matrix, paid):
    """For a chain with one recurrent class."""
    ones = jnp.full_like(paid, 1 / len(paid))
    stationary = mrp_values(matrix.T - ones[:, None], ones, 1)
    gain = stationary @ paid
    return gain, mrp_values(matrix - stationary, paid - gain, 1)


def bias(transitions, rewards, _, policy):
    return gain_and_bias(*chain(transitions, rewards, policy))[1]


def best_gain(transitions, rewards, *_):
    """Policy iteration, if every policy has one recurrent class."""
    states = jnp.arange(len(rewards))

    def improve(state):
        actions = state[0]
        gain, bias = gain_and_bias(transitions[states, actions], rewards[states, actions])
        table = rewards + transitions @ bias
        margin = jnp.finfo(table.dtype).eps ** 0.75 * jnp.abs(bias).max()
        better = table.max(axis=1) > table[states, actions] + margin
        return jnp.where(better, table.argmax(axis=1), actions), gain, better.any()

    start = rewards.argmax(axis=1), jnp.zeros(()), True
    return jnp.full(len(rewards), lax.while_loop(lambda state: state[2], improve, start)[1])


def episodes(key, transitions, policy, starts, horizon):
    """The states and actions of one episode from each of `starts`."""
    choices, moves = policy.cumsum(axis=-1), transitions.cumsum(axis=-1)

    def draw(key, rows):
        levels = jax.random.uniform(key, (len(rows), 1))
        return (rows[:, :-1] < levels).sum(axis=1)

    def step(states, keys):
        actions = draw(keys[0], choices[states])
        return draw(keys[1], moves[states, actions]), (states, actions)

    return lax.scan(step, starts, jax.random.split(key, (horizon, 2)))[1]


def rollout(key, transitions, rewards, _, policy, horizon):
    return rewards[episodes(key, transitions, policy, jnp.array([len(rewards) - 1]), horizon)][:, 0]


def monte_carlo(key, transitions, rewards, gamma, policy, count, horizon):
    starts = jnp.repeat(jnp.arange(len(rewards)), count)
    paid = rewards[episodes(key, transitions, policy, starts, horizon)]
    return (gamma ** jnp.arange(horizon) @ paid).reshape(-1, count).mean(axis=1)


def sample_occupancy(key, transitions, rewards, gamma, policy, count, horizon):
    starts = jax.random.randint(key, (count,), 0, len(rewards), int)
    weights = gamma ** jnp.arange(horizon)[:, None]
    visits = episodes(key, transitions, policy, starts, horizon)
    return jnp.zeros_like(rewards).at[visits].add(weights / (count * weights.sum()))


def returns(rewards, gamma):
    def back_up(later, reward):
        return (reward + gamma * later,) * 2

    return lax.scan(back_up, jnp.zeros_like(rewards[0]), rewards, reverse=True)[1]


def ascend(transitions, rewards, gamma, _, steps, optimizer):
    """The expected return after `steps` on softmax logits."""

    def loss(logits):
        return -expected_return(transitions, rewards, gamma, jax.nn.softmax(logits))

    def step(state, _):
        updates, moments = optimizer.update(jax.grad(loss)(state[0]), state[1])
        return (state[0] + updates, moments), None

    logits = jnp.zeros(rewards.shape)
    return -loss(lax.scan(step, (logits, optimizer.init(logits)), length=steps)[0][0])


def constrained_return(transitions, rewards, gamma, cost, budget):
    """The occupancy linear program, by SciPy."""
    size, actions = rewards.shape
    flows = np.repeat(np.eye(size), actions, axis=1) - gamma * np.reshape(transitions, (-1, size)).T
    limit, start = (np.reshape(cost, (1, -1)), [budget]), np.full(size, 1 / size)
    return -linprog(-np.ravel(rewards), *limit, flows, start).fun
