"""Each route through the linear solve, on chains that are hard for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import spsolve

import jaxmdp as jm
from tests import oracle
from tests.forms import hard_chain
from tests.oracle import assert_close

KINDS = ["mixing", "walk", "cycle", "multichain"]
GAMMAS = 1 - np.geomspace(0.5, 1e-4, 48)


def chains(num_states, sparse=False):
    """Models of one shape, so that they share compiled code, with their matrices and rewards."""
    rewards = np.random.default_rng(0).random(num_states)
    for kind in KINDS:
        matrix = hard_chain(kind, num_states)
        transitions = matrix
        if sparse:
            successors = np.argsort(-matrix, axis=1)[:, :4]
            transitions = jm.Sparse(successors, np.take_along_axis(matrix, successors, axis=1))
        yield jm.MRP(transitions, rewards, initial=0), matrix, rewards


def inverse(matrix, gamma):
    return np.linalg.inv(np.eye(len(matrix)) - gamma * matrix)


@pytest.mark.parametrize(
    ("num_states", "sparse"), [(8, False), (40, False), (260, False), (260, True), (1030, True)]
)
def test_one_system(num_states, sparse, either_float):
    for model, matrix, rewards in chains(num_states, sparse):
        for gamma in (0.9, 0.9999):
            visits = inverse(matrix, gamma)
            assert_close(jm.values(model, gamma), visits @ rewards, either_float)
            assert_close(
                jm.state_occupancy(model, gamma), (1 - gamma) * visits[0], 10 * either_float
            )


@pytest.mark.parametrize(("num_states", "sparse"), [(8, False), (260, False), (1030, True)])
@pytest.mark.parametrize("of", [jm.values, jm.state_occupancy])
@pytest.mark.thorough
def test_a_sweep_of_gammas(num_states, sparse, of):
    for model, matrix, rewards in chains(num_states, sparse):
        swept = jm.sweep(model, GAMMAS, of=of)
        for i in (0, 30, 47):
            visits = inverse(matrix, GAMMAS[i])
            assert_close(
                swept[i], visits @ rewards if of is jm.values else (1 - GAMMAS[i]) * visits[0], 1e-8
            )


def test_a_float32_sweep_keeps_the_complement_even_through_a_lambda(float32):
    def values(model, gamma):
        return 2 * jm.values(model, gamma)

    for model, matrix, rewards in chains(260):
        assert_close(
            jm.sweep(model, GAMMAS, of=values)[-1], 2 * inverse(matrix, 0.9999) @ rewards, 1e-6
        )


@pytest.mark.thorough
def test_derivatives_along_a_sweep():
    forward = jax.jit(jax.vmap(jax.jacfwd(jm.values, 1), (None, 0)))
    backward = jax.jit(jax.grad(lambda gammas, model: (jm.sweep(model, gammas) ** 2).sum() / 2))
    for model, matrix, rewards in chains(260):
        slopes, gradient = forward(model, GAMMAS), backward(GAMMAS, model)
        for i in (0, 30, 47):
            visits = inverse(matrix, GAMMAS[i])
            assert_close(slopes[i], visits @ matrix @ visits @ rewards, 1e-8)
            assert_close(gradient[i], visits @ rewards @ visits @ matrix @ visits @ rewards, 1e-8)


@pytest.mark.parametrize(("num_states", "count"), [(7, 1500), (64, 20), (300, 9)])
def test_a_batch_of_policies_with_hard_and_bad_members(num_states, count):
    transitions, rewards, _ = oracle.random_mdp(1, num_states, 2, 5)
    transitions[:, 1] = hard_chain("cycle", num_states)
    policies = np.random.default_rng(0).dirichlet([4, 1], (count, num_states))
    policies[1], policies[2, 3] = [0, 1], [0.7, 0.7]
    batch = jax.vmap(jm.values, (None, None, 0))(jm.MDP(transitions, rewards), 0.99, policies)
    assert np.isnan(batch).any(axis=1).tolist() == [i == 2 for i in range(count)]
    assert np.isnan(batch[2]).all()
    for i in (0, 1, count - 1):
        assert_close(batch[i], oracle.values(transitions, rewards, 0.99, policies[i]))


def test_a_policy_that_sums_to_one_within_rounding_counts_as_exact():
    transitions, rewards, policy = oracle.random_mdp(0)
    values = jm.values(jm.MDP(transitions, rewards), 0.9999, policy * (1 + 3e-7))
    assert_close(values, oracle.values(transitions, rewards, 0.9999, policy))


@pytest.mark.parametrize(("num_states", "count"), [(40, 50), (260, 3)])
def test_a_batch_of_rewards_of_very_different_sizes(num_states, count):
    batch = (
        np.random.default_rng(0).normal(size=(count, num_states))
        * np.geomspace(1e-30, 1e30, count)[:, None]
    )
    run = jax.jit(
        jax.vmap(lambda model, rewards: jm.values(model.replace(rewards=rewards), 0.99), (None, 0))
    )
    for model, matrix, _ in chains(num_states):
        for values, rewards in zip(run(model, batch), batch, strict=True):
            assert_close(values, inverse(matrix, 0.99) @ rewards)


@pytest.mark.parametrize(("num_states", "sparse"), [(260, False), (1030, True)])
@pytest.mark.thorough
def test_each_gamma_with_rewards_of_its_own(num_states, sparse):
    model, matrix, _ = next(chains(num_states, sparse))
    rewards = np.random.default_rng(1).random((12, num_states))
    batch = jax.vmap(lambda gamma, r: jm.values(model.replace(rewards=r), gamma))(
        GAMMAS[:12], rewards
    )
    assert_close(batch[-1], inverse(matrix, GAMMAS[11]) @ rewards[-1])


@pytest.mark.parametrize("num_states", [8, 18])
def test_gamma_next_to_one_against_fractions(num_states):
    gamma = 1 - 2.0**-40
    for model, matrix, rewards in chains(num_states):
        system = np.eye(num_states, dtype=object) - oracle.fractions(
            gamma
        ) * oracle.exact_distributions(matrix)
        assert_close(jm.values(model, gamma), oracle.exact_solve(system, oracle.fractions(rewards)))
        start = oracle.fractions((1 - gamma) * np.eye(num_states)[0])
        assert_close(jm.state_occupancy(model, gamma), oracle.exact_solve(system.T, start))


def test_a_large_sparse_chain_next_to_one():
    size, gamma = 2000, 1 - 2.0**-36
    shift = scipy.sparse.eye_array(size, k=1) + scipy.sparse.eye_array(size, k=1 - size)
    model = jm.MRP((shift + shift.T) / 2, np.ones(size))
    assert_close(jm.values(model, gamma), np.full(size, 2.0**36))


@pytest.mark.parametrize("gamma", [1 - 1e-6, 1])
@pytest.mark.thorough
def test_a_long_walk_with_a_drift_and_an_end_in_the_middle(gamma):
    size = 20_000
    shift = scipy.sparse.eye_array(size, k=1) + scipy.sparse.eye_array(size, k=1 - size)
    alive = np.arange(size) != size // 2
    matrix, rewards = 0.6 * shift + 0.4 * shift.T, alive * np.random.default_rng(0).random(size)
    model = jm.MRP(matrix, rewards, terminal=~alive, initial=0)
    system = (scipy.sparse.eye_array(size) - gamma * matrix * alive[:, None]).tocsc()
    assert_close(jm.values(model, gamma), spsolve(system, rewards))
    visits = jm.state_occupancy(model, gamma, normalize=False)
    assert_close(visits * alive, alive * spsolve(system.T, 1.0 * (np.arange(size) == 0)))


@pytest.mark.thorough
def test_a_large_sparse_grid_under_policies_that_diffuse_or_drift():
    mdp = jm.examples.gridworld(["." * 39 + "G"] + ["." * 40] * 39, slip=0.2, sparse=True)
    transitions = oracle.dense(mdp)
    for weights in ([0.25, 0.25, 0.25, 0.25], [0.01, 0.97, 0.01, 0.01]):
        policy = np.tile(weights, (1600, 1))
        visits = oracle.successor(transitions, 0.9999, policy)
        assert_close(jm.values(mdp, 0.9999, policy), visits @ (policy * mdp.rewards).sum(axis=1))
        assert_close(jm.state_occupancy(mdp, 0.9999, policy, normalize=False), mdp.initial @ visits)


def test_the_gradient_of_a_tiny_loss_keeps_its_digits():
    model, matrix, rewards = next(chains(260))
    gradient = jax.grad(lambda r: 1e-200 * jm.values(model.replace(rewards=r), 0.99)[0])(
        jnp.asarray(rewards)
    )
    assert_close(gradient, 1e-200 * inverse(matrix, 0.99)[0])


@pytest.mark.parametrize(
    ("values", "gammas"),
    [
        (jm.values, (0.99, 0.9)),
        (lambda *given: jm.evaluate(*given, method="direct").values, (1 - 2.0**-27, 1 - 2.0**-26)),
    ],
)
def test_two_batched_solves_in_one_program_do_not_deadlock(values, gammas):
    models = [jm.MRP(np.roll(np.eye(300), 1, axis=1), np.full(300, r)) for r in range(16)]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    both = jax.jit(jax.vmap(lambda model: sum(values(model, gamma) for gamma in gammas)))
    assert_close(both(stack)[:, 0], sum(1 / (1 - gamma) for gamma in gammas) * np.arange(16))


@pytest.mark.parametrize("gamma", [0, 0.3, 1 - 2.0**-30])
def test_a_long_deterministic_cycle(gamma):
    size = 50_000
    successors = jm.Sparse(np.roll(np.arange(size), -1)[:, None], np.ones((size, 1)))
    model = jm.MRP(successors, np.arange(size) == 0, initial=0)
    visits = gamma ** np.arange(size) / (-np.expm1(size * np.log(gamma)) if gamma else 1)
    assert_close(jm.state_occupancy(model, gamma, normalize=False), visits)
    assert_close(jm.values(model, gamma), np.roll(visits[::-1], 1))


def test_the_long_run_of_a_deterministic_cycle():
    successors = jm.Sparse(np.roll(np.arange(50), -1)[:, None], np.ones((50, 1)))
    gain, bias, distribution = jm.average_reward(jm.MRP(successors, 50.0 * (np.arange(50) == 49)))
    assert_close(gain, np.ones(50))
    assert_close(bias, np.arange(50) - 24.5)
    assert_close(distribution, np.full(50, 0.02))


@pytest.mark.parametrize("gamma", [0.9999, 0.99999])
def test_a_large_dense_chain_is_corrected_from_float32_factors(gamma):
    for model, matrix, rewards in chains(400):
        visits = inverse(matrix, gamma)
        assert_close(jm.values(model, gamma), visits @ rewards)
        assert_close(jm.state_occupancy(model, gamma), (1 - gamma) * visits[0], 1e-8)
