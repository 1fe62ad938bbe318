"""The default groups: each row races jaxmdp against the fastest other ways that we know."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmdp as jm
from experiments.benchmark import models, peers, plain
from experiments.benchmark.row import Peer, Row, compiled, cpu_stride, jitted, ready


def states(model) -> str:
    return f"{model.num_states:,} states"


def splu_peers(function, *arguments) -> dict[str, Peer]:
    return {name: ready(function, *arguments, **how) for name, how in peers.SPLU_OPTIONS.items()}


def dense_grid(size, random):
    return models.grid(size, random).mdp().to_dense()


def gamma_sweep(model, draw, *, derivative=False):
    mdp, gammas = model(draw.size(1000), draw.random), models.gammas(draw.size(256))
    [policy] = models.policies(mdp, 1, draw.random)
    arrays = np.asarray(mdp.transitions), np.asarray(mdp.rewards)

    def swept(function, kept):
        stride = cpu_stride(len(gammas), kept)
        each = jax.vmap(jax.jacfwd(function, 2) if derivative else function, (None, None, 0, None))
        return compiled(each, *arrays, gammas[::stride], policy, stride=stride)

    rivals = {
        "vmapped LU": swept(plain.values, 4),
        "NumPy eig": ready(peers.eigen_sweep, *arrays, gammas, policy, derivative=derivative),
    }
    if model is not models.cycle:  # There a Krylov method needs a step for each state.
        rivals["vmapped BiCGSTAB"] = swept(plain.krylov_values, 64)
    ours = jax.vmap(jax.jacfwd(jm.values, 1) if derivative else jm.values, (None, 0, None))
    yield Row(f"{len(gammas)} gammas, {states(mdp)}", jitted(ours, mdp, gammas, policy), rivals)


def sparse_sweep(draw):
    mdp = models.garnet(draw.size(100_000), draw.random, sparse=True)
    gammas, actions = models.gammas(draw.size(256)), jnp.zeros(mdp.num_states, int)
    stride = max(1, len(gammas) // 8)

    def one_by_one():
        jax.block_until_ready(jm.values(mdp, gammas[0], actions))
        return lambda: [jm.values(mdp, gamma, actions) for gamma in gammas[::stride]]

    rivals = {"jm.values for each γ": Peer(one_by_one, stride)}
    yield Row(
        f"{len(gammas)} gammas, {states(mdp)}", partial(jm.sweep, mdp, gammas, actions), rivals
    )


def policy_batch(count, size, draw):
    mdp = models.garnet(draw.size(size), draw.random)
    policies = models.policies(mdp, draw.size(count), draw.random)

    def batched(function, kept):
        stride, each = cpu_stride(len(policies), kept), jax.vmap(function, (None, None, None, 0))
        return compiled(each, mdp.transitions, mdp.rewards, 0.99, policies[::stride], stride=stride)

    kept = max(4, 2**22 // size**2)
    rivals = {"vmapped LU": batched(plain.values, kept)}
    if size > 16:
        rivals["vmapped BiCGSTAB"] = batched(plain.krylov_values, kept)
    ours = jitted(jax.vmap(jm.values, (None, None, 0)), mdp, 0.99, policies)
    yield Row(f"{len(policies):,} policies, {states(mdp)}", ours, rivals)


def policy_gradient(draw):
    mdp = models.garnet(draw.size(2000), draw.random, actions=8)
    [policy] = models.policies(mdp, 1, draw.random)
    arguments = mdp.transitions, mdp.rewards, 0.99, policy

    def krylov_return(*arguments):
        return plain.krylov_values(*arguments).mean()

    rivals = {
        "JAX LU": compiled(jax.grad(plain.expected_return, 3), *arguments),
        "JAX BiCGSTAB": compiled(jax.grad(krylov_return, 3), *arguments),
    }
    yield Row(states(mdp), jitted(jax.grad(jm.expected_return, 2), mdp, 0.99, policy), rivals)


def soft_gradient(draw):
    mdp = models.garnet(draw.size(200), draw.random)

    def ours(rewards, mdp):
        return jm.solve(mdp.replace(rewards=rewards), 0.999, temperature=1.0).values.mean()

    def theirs(rewards, transitions):
        return plain.differentiable_soft_values(transitions, rewards, 0.999).mean()

    rivals = {"soft policy iteration": compiled(jax.grad(theirs), mdp.rewards, mdp.transitions)}
    yield Row(states(mdp), jitted(jax.grad(ours), mdp.rewards, mdp), rivals)


def sparse_garnet(actions, branching, size, random):
    return models.Table.of(models.garnet(size, random, actions, branching, sparse=True))


def sparse_control(model, size, gamma, draw):
    table = model(draw.size(size), draw.random)
    mdp = table.mdp()
    rivals = {"QuantEcon mpi": Peer(partial(peers.quantecon_solver, table, gamma, 1e-6))}
    if model is models.grid:  # A Garnet's factors would fill in.
        arguments, how = (table.matrix(), table.rewards, gamma), "SciPy splu, no pivoting"
        rivals[how] = splu_peers(peers.sparse_policy_iteration, *arguments)[how]
    yield Row(states(mdp), lambda: jm.solve(mdp, gamma, tol=1e-6).values, rivals, floor=1e-8)


def factored_control(model, size, solver, gamma, draw):
    mdp, *arrays = model(draw.size(size), draw.random)
    rivals = {"structured JAX": compiled(solver, *arrays, gamma)}
    yield Row(states(mdp), lambda: jm.solve(mdp, gamma).values, rivals)


def population(draw):
    mdp, utility, chain = models.savings(draw.size(12_800), draw.random)
    # The peer's solver finds the policy, so that nothing of jaxmdp's is compiled beforehand.
    values = np.reshape(plain.solve_savings(utility, chain, 0.98), utility.shape[:2])
    choice = np.argmax(utility + 0.98 * (chain @ values.T), axis=2)
    ours = partial(jm.stationary_distribution, mdp, jnp.asarray(choice.ravel()))
    rivals = {"power iteration": compiled(plain.population, choice, chain)}
    yield Row(states(mdp), ours, rivals, floor=1e-9)


def protocol(draw, *, is_controlled):
    table = models.protocol(draw.size(50_000), draw.random)
    if is_controlled:
        model = table.mdp()
        ours = lambda: jm.solve(model, 1).values  # noqa: E731
    else:
        table = models.Table(*(part[:, :1] for part in table[:3]), table.terminal)
        transitions = jm.Sparse(table.next_states[:, 0], table.probabilities[:, 0])
        model = jm.MRP(transitions, table.rewards[:, 0], terminal=table.terminal)
        ours = partial(jm.values, model, 1)
    rivals = {
        "SciPy splu, in order": Peer(partial(peers.ordered_policy_iteration, table)),
        "Storm": Peer(partial(peers.storm, table)),
    }
    yield Row(states(model), ours, rivals, rtol=1e-5)  # Storm's default precision is 1e-6 a step.


def mesh(model, gamma, draw):
    table = model(draw.size(10_000), draw.random)
    mdp, arguments = table.mdp(), (table.matrix(), table.rewards, gamma)

    def ours():
        if gamma:
            return jm.solve(mdp, gamma).values
        if mdp.num_actions > 1:
            return jm.solve_average(mdp).gain
        return jm.average_reward(mdp, np.zeros(mdp.num_states, int)).gain

    yield Row(states(mdp), ours, splu_peers(peers.sparse_policy_iteration, *arguments))


def single_reward(draw, *, transposed):
    table = models.grid(draw.size(10_000), draw.random, prizes=1)
    mdp, matrix = table.mdp(initial=0), table.matrix()
    chain, uniform = sum(matrix[a::4] for a in range(4)) / 4, jnp.full(table.rewards.shape, 0.25)
    system = (
        (chain.T, 0.1 * np.array(mdp.initial)) if transposed else (chain, table.rewards.mean(1))
    )
    ours = partial(jm.state_occupancy if transposed else jm.values, mdp, 0.9, uniform)
    yield Row(states(mdp), ours, splu_peers(peers.sparse_solve, *system, 0.9))


def monte_carlo(size, draw):
    mdp = models.garnet(draw.size(size), draw.random, actions=1)
    arrays = np.array(mdp.transitions)[:, 0], np.array(mdp.rewards)[:, 0]
    mrp, episodes = jm.MRP(*arrays), draw.size(10**5) // mdp.num_states
    sample = partial(jm.monte_carlo, jax.random.key(0), mrp, 0.99, episodes=episodes, horizon=100)
    rivals = {"QuantEcon": Peer(partial(peers.quantecon_returns, *arrays, 0.99, episodes, 100))}
    size = f"{100 * episodes * mrp.num_states:,} steps, {states(mrp)}"
    yield Row(size, lambda: sample().values, rivals, rtol=0, floor=1 / math.sqrt(episodes))


def returns(draw):
    rewards = draw.random.random((draw.size(1000), draw.size(4096)))
    rivals = {"JAX scan": compiled(plain.returns, rewards, 0.99)}
    yield Row("{:,} steps × {:,}".format(*rewards.shape), jitted(jm.returns, rewards, 0.99), rivals)


def crossed(function, count):
    """`function` of every combination of the members of its `count` arguments."""
    for axis in reversed(range(count)):
        function = jax.vmap(function, tuple(0 if i == axis else None for i in range(count)))
    return function


def study_models(size, count, draw):
    """A stack of models, its arrays, and the operations in one LU solve and one backup."""
    size = draw.size(size)
    stack = jm.stack([models.garnet(size, draw.random, 4, 3) for _ in range(draw.size(count))])
    return stack, (stack.transitions, stack.rewards), 2 / 3 * size**3 + (2 + 2 * 4) * size**2


def gradient_study(size, count, steps, draw, *, is_own_loop=False):
    stack, arrays, operations = study_models(size, count, draw)
    axes = np.array([0.5, 0.9, 0.99]), np.array([0.03, 0.1, 0.3])

    def ours(mdp, gamma, rate):
        if not is_own_loop:
            return jm.optimize_policy(mdp, gamma, steps=steps, optimizer=optax.sgd(rate)).history

        def objective(logits):
            return jm.expected_return(mdp, gamma, jm.Softmax(logits))

        return plain.ascend(objective, mdp.rewards.shape, optax.sgd(rate), steps)

    def theirs(arrays, gamma, rate):
        return plain.softmax_ascent(*arrays, gamma, optax.sgd(rate), steps)

    count, size = stack.rewards.shape[:2]
    operations += (2 + 2 * 4) * size**2  # The adjoint solve, and forming the policy's chain.
    yield Row(
        f"{9 * count:,} runs of {steps} steps, {size} states",
        jitted(crossed(ours, 3), stack, *axes),
        {"plain JAX": compiled(crossed(theirs, 3), arrays, *axes)},
        work=lambda: (9 * count * steps * operations, "FLOP"),
    )


def planning_study(size, count, draw):
    stack, arrays, operations = study_models(size, count, draw)
    gammas = np.linspace(0.5, 0.99, 20)

    def theirs(part):
        return crossed(lambda arrays, gamma: plain.policy_iteration(*arrays, gamma)[part], 2)

    count, size = stack.rewards.shape[:2]
    yield Row(
        f"{20 * count:,} solves, {size} states",
        jitted(crossed(lambda mdp, gamma: jm.solve(mdp, gamma).values, 2), stack, gammas),
        {"plain JAX": compiled(theirs(0), arrays, gammas)},
        work=lambda: (operations * int(jitted(theirs(2), arrays, gammas)().sum()), "FLOP"),
    )


GROUPS = {
    "sweeps": {
        "Garnet": partial(gamma_sweep, models.garnet),
        "Garnet, dV/dγ": partial(gamma_sweep, models.garnet, derivative=True),
        "Grid": partial(gamma_sweep, dense_grid),
        "Cycle": partial(gamma_sweep, models.cycle),
        "Sparse Garnet": sparse_sweep,
    },
    "policies": {
        "Values, tiny model": partial(policy_batch, 65_536, 7),
        "Values, small model": partial(policy_batch, 4096, 64),
        "Values, large model": partial(policy_batch, 64, 1000),
        "Policy gradient": policy_gradient,
        "Gradient through soft solve": soft_gradient,
    },
    "control": {
        "Garnet(S, 10, 10), γ = 0.99": partial(
            sparse_control, partial(sparse_garnet, 10, 10), 100_000, 0.99
        ),
        "Garnet(S, 4, 3), γ = 0.999": partial(
            sparse_control, partial(sparse_garnet, 4, 3), 100_000, 0.999
        ),
        "Grid, γ = 0.999": partial(sparse_control, models.grid, 20_000, 0.999),
    },
    "structure": {
        "Savings, solve": partial(
            factored_control, models.savings, 12_800, plain.solve_savings, 0.98
        ),
        "Savings, stationary distribution": population,
        "Inventory, solve": partial(
            factored_control, models.inventory, 500, plain.solve_inventory, 0.999
        ),
        "Protocol, values": partial(protocol, is_controlled=False),
        "Protocol, solve": partial(protocol, is_controlled=True),
        "Tandem queue, γ = 0.9999": partial(mesh, models.tandem_queue, 0.9999),
        "Tandem queue, best gain": partial(mesh, models.tandem_queue, None),
        "Two time scales, gain": partial(mesh, models.two_time_scales, None),
        "Grid with one reward, values": partial(single_reward, transposed=False),
        "Grid with one start, occupancy": partial(single_reward, transposed=True),
    },
    "studies": {
        "optimize_policy, tiny models": partial(gradient_study, 6, 200, 100),
        "optimize_policy, small models": partial(gradient_study, 20, 100, 50),
        "optimize_policy, medium models": partial(gradient_study, 100, 10, 20),
        "scan over grad, small models": partial(gradient_study, 20, 100, 50, is_own_loop=True),
        "solve, tiny models": partial(planning_study, 10, 200),
        "solve, medium models": partial(planning_study, 100, 20),
    },
    "sampling": {
        "Monte Carlo, tiny model": partial(monte_carlo, 7),
        "Monte Carlo, large model": partial(monte_carlo, 1000),
        "Returns": returns,
    },
}
