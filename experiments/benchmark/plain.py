"""The few lines of JAX that a user would write instead of jaxmdp. They check nothing."""

import jax
import jax.numpy as jnp
from jax import lax


def chain(transitions, rewards, policy):
    return jnp.einsum("sa,sat->st", policy, transitions), (policy * rewards).sum(axis=1)


def mrp_values(matrix, paid, gamma):
    return jnp.linalg.solve(jnp.eye(len(paid)) - gamma * matrix, paid)


def values(transitions, rewards, gamma, policy):
    return mrp_values(*chain(transitions, rewards, policy), gamma)


def krylov_values(transitions, rewards, gamma, policy):
    matrix, paid = chain(transitions, rewards, policy)
    system = lambda x: x - gamma * (matrix @ x)  # noqa: E731
    return jax.scipy.sparse.linalg.bicgstab(system, paid, tol=1e-10, maxiter=500)[0]


def expected_return(transitions, rewards, gamma, policy):
    return values(transitions, rewards, gamma, policy).mean()


def occupancy(transitions, rewards, gamma, policy):
    start = jnp.full(len(rewards), (1 - gamma) / len(rewards))
    return mrp_values(chain(transitions, rewards, policy)[0].T, start, gamma)[:, None] * policy


def stationary_distribution(transitions, rewards, _, policy):
    """For a chain with one recurrent class."""
    uniform = jnp.full(len(rewards), 1 / len(rewards))
    return mrp_values(chain(transitions, rewards, policy)[0].T - uniform[:, None], uniform, 1)


def finite_values(transitions, rewards, gamma, policy, horizon):
    matrix, paid = chain(transitions, rewards, policy)
    return lax.fori_loop(0, horizon, lambda _, v: paid + gamma * (matrix @ v), jnp.zeros_like(paid))


def policy_iteration(transitions, rewards, gamma):
    """The optimal values and actions, and the number of steps."""
    states = jnp.arange(len(rewards))

    def improve(state):
        _, actions, steps, _ = state
        current = mrp_values(transitions[states, actions], rewards[states, actions], gamma)
        table = rewards + gamma * (transitions @ current)
        margin = 16 * jnp.finfo(table.dtype).eps * jnp.abs(current).max()
        better = table.max(axis=1) > table[states, actions] + margin
        return current, jnp.where(better, table.argmax(axis=1), actions), steps + 1, better.any()

    start = jnp.zeros(len(rewards)), rewards.argmax(axis=1), 0, True
    return lax.while_loop(lambda state: state[3], improve, start)[:3]


def optimal_values(transitions, rewards, gamma, _=None):
    return policy_iteration(transitions, rewards, gamma)[0]


def differentiable_optimum(transitions, rewards, gamma, _=None):
    """By the envelope theorem, the optimal policy is held fixed."""
    actions = policy_iteration(*lax.stop_gradient((transitions, rewards, gamma)))[1]
    return values(transitions, rewards, gamma, jax.nn.one_hot(actions, rewards.shape[1]))


def soft_step(transitions, rewards, gamma, current):
    """The values of the soft greedy policy, at temperature 1. No derivative enters the policy."""
    log_policy = lax.stop_gradient(jax.nn.log_softmax(rewards + gamma * (transitions @ current)))
    return values(transitions, rewards - log_policy, gamma, jnp.exp(log_policy))


def soft_values(transitions, rewards, gamma, _=None):
    """Soft policy iteration."""

    def improve(state):
        current = soft_step(transitions, rewards, gamma, state[0])
        margin = jnp.finfo(current.dtype).eps ** 0.5 * jnp.abs(current).max()
        return current, jnp.abs(current - state[0]).max() > margin

    return lax.while_loop(lambda state: state[1], improve, (jnp.zeros(len(rewards)), True))[0]


def differentiable_soft_values(transitions, rewards, gamma, _=None):
    """Its gradient costs one adjoint solve."""
    fixed_point = soft_values(*lax.stop_gradient((transitions, rewards, gamma)))
    return soft_step(transitions, rewards, gamma, fixed_point)


def ascend(objective, shape, optimizer, steps):
    """The objective at each step of gradient ascent on logits."""

    def step(state, _):
        value, gradient = jax.value_and_grad(objective)(state[0])
        updates, moments = optimizer.update(-gradient, state[1])
        return (state[0] + updates, moments), value

    logits = jnp.zeros(shape)
    return lax.scan(step, (logits, optimizer.init(logits)), length=steps)[1]


def softmax_ascent(transitions, rewards, gamma, optimizer, steps):
    def objective(logits):
        return expected_return(transitions, rewards, gamma, jax.nn.softmax(logits))

    return ascend(objective, rewards.shape, optimizer, steps)


def draw(key, cumulative):
    """An index from each row of cumulative probabilities."""
    return (cumulative[:, :-1] < jax.random.uniform(key, (len(cumulative), 1))).sum(axis=1)


def sampled_rewards(key, transitions, rewards, policy, starts, horizon):
    """The (horizon, episodes) rewards of one episode from each of `starts`."""
    choices, moves = policy.cumsum(axis=-1), transitions.cumsum(axis=-1)

    def step(states, keys):
        actions = draw(keys[0], choices[states])
        return draw(keys[1], moves[states, actions]), rewards[states, actions]

    return lax.scan(step, starts, jax.random.split(key, (horizon, 2)))[1]


def returns(rewards, gamma):
    def back_up(later, reward):
        return (reward + gamma * later,) * 2

    return lax.scan(back_up, jnp.zeros_like(rewards[0]), rewards, reverse=True)[1]


def solve_savings(utility, incomes_chain, gamma):
    """Modified policy iteration, which stops on the span of a backup's change."""
    incomes = jnp.arange(len(incomes_chain))

    def improve(state):
        choice = (utility + gamma * (incomes_chain @ state[0].T)).argmax(axis=2)
        paid = jnp.take_along_axis(utility, choice[..., None], axis=2)[..., 0]

        def follow(_, current):
            return paid + gamma * (current @ incomes_chain.T)[choice, incomes]

        current = follow(0, state[0])
        gains = (current - state[0]) * gamma / (1 - gamma)
        return lax.fori_loop(0, 40, follow, current + gains.mean()), jnp.ptp(gains)

    def is_far(state):
        return state[1] > 1e-9 * jnp.abs(state[0]).max()

    return lax.while_loop(is_far, improve, (jnp.zeros(utility.shape[:2]), jnp.inf))[0].ravel()


def population(choice, incomes_chain):
    """The long-run share of households at each [wealth, income], by power iteration."""

    def move(state):
        saved = jnp.zeros_like(state[0]).at[choice, jnp.arange(len(incomes_chain))].add(state[0])
        return saved @ incomes_chain, state[0]

    def is_far(state):
        return jnp.abs(state[0] - state[1]).sum() > 1e-12

    uniform = jnp.full(choice.shape, 1 / choice.size)
    return lax.while_loop(is_far, move, (uniform, 0 * uniform))[0].ravel()


def solve_inventory(profit, then, gamma):
    """Policy iteration, with a dense solve of each policy's rows of `then`."""
    stock = jnp.arange(len(then))

    def improve(state):
        current = mrp_values(then[state[1]], profit[stock, state[1]], gamma)
        better = (profit + gamma * (then @ current)).argmax(axis=1)
        return current, better, (better != state[1]).any()

    start = jnp.zeros(len(then)), profit.argmax(axis=1), True
    return lax.while_loop(lambda state: state[2], improve, start)[0]
