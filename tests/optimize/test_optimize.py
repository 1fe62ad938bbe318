import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import entr, logsumexp, softmax

import jaxmdp as jm
from jaxmdp import objectives
from jaxmdp._src.optimize.policy_gradient import optimize_policy
from tests import oracle
from tests.oracle import assert_close

GAMMA = 0.9
TRANSITIONS, REWARDS, POLICY = oracle.random_mdp(3)
LOGITS = np.log(POLICY)
MASK = np.ones((5, 3), bool)
MASK[np.arange(3), REWARDS.argmax(axis=1)[:3]] = False
ADAM, SGD, LBFGS = optax.adam(0.1), optax.sgd(1.0), optax.lbfgs()


@pytest.fixture
def mdp(float64):
    return jm.MDP(TRANSITIONS, REWARDS)


def best_return(rewards=REWARDS, gamma=GAMMA):
    return oracle.optimal_values(TRANSITIONS, rewards, gamma).mean()


def state_occupancy(policy):
    return (1 - GAMMA) * oracle.successor(TRANSITIONS, GAMMA, policy).mean(axis=0)


def numerical_jacobian(function, x, h=1e-5):
    shifts = h * np.eye(x.size).reshape(-1, *x.shape)
    return np.array([function(x + shift) - function(x - shift) for shift in shifts]) / (2 * h)


@pytest.mark.parametrize("gamma", [0, 0.9, 0.9999])
@pytest.mark.parametrize("scale", [1e-20, -1, 1e20])
def test_defaults_reach_the_optimum_at_any_scale(either_float, gamma, scale):
    mdp = jm.MDP(TRANSITIONS, scale * REWARDS, action_mask=MASK)
    result = optimize_policy(mdp, gamma, steps=100)
    best = best_return(np.where(MASK, scale * REWARDS, -np.inf), gamma)
    assert_close(result.value, best, either_float)
    reached = oracle.values(TRANSITIONS, scale * REWARDS, gamma, np.array(result.policy, float))
    assert_close(reached.mean(), best, either_float)
    assert not result.policy[~MASK].any()


def test_a_vanishing_gradient_does_not_stop_it(float32):
    # The first return is about 1e-30, and the square of its gradient underflows.
    result = optimize_policy(jm.examples.exploration_chain(60), GAMMA, steps=100)
    assert result.history[0] < 1e-25
    assert_close(result.value, GAMMA**59 / (1 - GAMMA), 1e-5)


def test_regularized_optimum_is_the_soft_one(float32):
    rewards = REWARDS * (np.arange(5) < 4)[:, None]
    mdp = jm.MDP(TRANSITIONS, rewards, terminal=[4], action_mask=MASK)
    values = np.zeros(5)
    for _ in range(400):
        table = np.where(MASK, rewards + GAMMA * TRANSITIONS @ values, -np.inf)
        values = np.append(0.5 * logsumexp(table[:4] / 0.5, axis=1), 0)
    result = optimize_policy(mdp, GAMMA, steps=300, objective=objectives.entropy_regularized(0.5))
    assert_close(result.value, values[:4].mean(), 1e-6)
    assert_close(result.policy[:4], softmax(table[:4] / 0.5, axis=1), 1e-5)


def test_imitation_recovers_the_policy(mdp):
    target = state_occupancy(POLICY)[:, None] * POLICY
    result = optimize_policy(mdp, GAMMA, steps=300, objective=objectives.imitation(target))
    assert_close(result.policy, POLICY, 1e-6)
    assert_close(result.occupancy, target, 1e-6)


@pytest.mark.parametrize("natural", [False, True])
def test_a_step_follows_the_gradient_of_any_objective(mdp, natural):
    def entropy(logits):
        return entr(state_occupancy(softmax(logits, axis=1))).sum()

    expected = numerical_jacobian(entropy, LOGITS)
    if natural:
        scores = numerical_jacobian(lambda x: np.log(softmax(x, axis=1)).ravel(), LOGITS)
        fisher = scores * (state_occupancy(POLICY)[:, None] * POLICY).ravel() @ scores.T
        expected = np.linalg.pinv(fisher, rcond=1e-8) @ expected
    options = {"objective": objectives.state_entropy, "optimizer": SGD, "natural": natural}
    result = optimize_policy(mdp, GAMMA, steps=1, params=LOGITS, **options)
    step = result.params - LOGITS
    assert_close(result.history, [entropy(LOGITS)])
    assert_close(step - natural * step.mean(axis=1, keepdims=True), expected.reshape(5, 3), 1e-6)


@pytest.mark.parametrize("rewards", [REWARDS, REWARDS - REWARDS.max(axis=1, keepdims=True)])
@pytest.mark.thorough
def test_lbfgs_stays_at_the_optimum_long_after_it_arrives(float32, rewards):
    result = optimize_policy(jm.MDP(TRANSITIONS, rewards), GAMMA, steps=300, optimizer=LBFGS)
    np.testing.assert_allclose(result.history[40:], best_return(rewards), rtol=0, atol=1e-4)


def test_networks_mapped_over_seeds(float32):
    mdp = jm.MDP(TRANSITIONS, REWARDS, action_mask=MASK)

    def network(params):
        return jnp.tanh(params["hidden"]) @ params["output"]

    random = np.random.default_rng(0)
    params = {"hidden": random.normal(size=(2, 5, 8)), "output": np.zeros((2, 8, 3))}
    results = jax.vmap(lambda p: optimize_policy(mdp, GAMMA, steps=300, policy=network, params=p))(
        params
    )
    assert_close(results.value, [best_return(np.where(MASK, REWARDS, -np.inf))] * 2, 1e-4)
    assert not results.policy[:, ~MASK].any()


def test_a_run_can_be_continued_and_recorded(mdp):
    def first_state(policy):
        return {"row": policy[0]}

    options = {"optimizer": ADAM, "record": first_state}
    whole = optimize_policy(mdp, GAMMA, steps=300, **options)
    first = optimize_policy(mdp, GAMMA, steps=20, **options)
    rest = optimize_policy(mdp, GAMMA, steps=280, start=first, **options)
    np.testing.assert_array_equal(rest.params, whole.params)
    np.testing.assert_array_equal(np.append(first.history, rest.history), whole.history)
    assert whole.records["row"].shape == (300, 3)
    assert_close(whole.records["row"][20], first.policy[0])
    assert_close(whole.history[20], first.value)
    assert optimize_policy(mdp, GAMMA, steps=0, **options).history.shape == (0,)
    assert "history: float64[300]" in repr(whole)
    with pytest.raises(ValueError, match="different optimizer"):
        optimize_policy(mdp, GAMMA, steps=1, start=first)


@pytest.mark.thorough
def test_where_a_run_pauses_changes_no_digit(float64, monkeypatch):
    # Large enough for iterative solves, which start from those of the last steps.
    large, runs = jm.examples.garnet(3000, 2, 3, sparse=True), []
    for count in (1, 5):
        monkeypatch.setattr("jaxmdp._src.support.staging._next_count", lambda *_, n=count: n)
        runs.append(optimize_policy(large, GAMMA, steps=8, optimizer=ADAM))
    np.testing.assert_array_equal(runs[0].params, runs[1].params)


def test_new_numbers_do_not_compile_again(mdp):
    traces = []

    def count(policy):
        traces.append(None)

    def run(mdp, gamma, temperature, steps, start=None):
        objective = objectives.entropy_regularized(temperature)
        options = {"objective": objective, "optimizer": ADAM, "record": count}
        return optimize_policy(mdp, gamma, steps=steps, start=start, **options)

    first = run(mdp, GAMMA, 0.1, 5)
    traces.clear()
    run(mdp.replace(rewards=-REWARDS), 0.5, 0.2, 600, first)
    assert len(traces) == 1  # One look for a change. Compiling would trace it again.


def test_a_batch_of_gammas_and_rates_with_bad_members(mdp):
    def run(gamma, rate):
        return optimize_policy(mdp, gamma, steps=3, optimizer=optax.sgd(rate), natural=True)

    results = jax.vmap(run)(np.array([0.5, 0.9, 1, 1.5, 0.9]), np.array([0.2, 0.01, 1, 1, np.nan]))
    for member, (gamma, rate) in enumerate([(0.5, 0.2), (0.9, 0.01)]):
        policy = np.full((5, 3), 1 / 3)
        for _ in range(3):
            table = REWARDS + gamma * TRANSITIONS @ oracle.values(
                TRANSITIONS, REWARDS, gamma, policy
            )
            policy = softmax(np.log(policy) + rate * table / (1 - gamma), axis=1)
        assert_close(results.policy[member], policy)
    for spoiled in results.policy, results.params, results.value, results.history:
        assert np.isnan(spoiled[2:]).all()


def test_a_run_is_differentiable_in_its_rate(mdp):
    def value(logits):
        return oracle.values(TRANSITIONS, REWARDS, GAMMA, softmax(logits, axis=1)).mean()

    def reached(rate):
        return optimize_policy(mdp, GAMMA, steps=1, optimizer=optax.sgd(rate), params=LOGITS).value

    # One step of length η gains η |gradient|² to first order.
    assert_close(jax.grad(reached)(0.0), (numerical_jacobian(value, LOGITS) ** 2).sum(), 1e-6)


def test_an_objective_that_stops_being_finite_is_reported(mdp):
    def cliff(mdp, gamma, occupancy):
        return -jnp.log(0.5 - occupancy[:, 0].sum())

    with pytest.raises(jm.ConvergenceError, match=r"After step \d+ "):
        optimize_policy(mdp, GAMMA, steps=1000, objective=cliff)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gamma": 1}, ValueError, "needs gamma < 1"),
        ({"steps": -1}, ValueError, "steps must be at least 0"),
        ({"steps": 10**10}, ValueError, "over the limit"),
        ({"optimizer": optax.adam}, TypeError, "must be an optax optimiser"),
        ({"policy": POLICY}, TypeError, "pass them as params"),
        ({"policy": jnp.tanh}, TypeError, "needs params"),
        ({"policy": jnp.tanh, "params": np.ones(3)}, ValueError, r"policy\(params\) must have"),
        ({"policy": jnp.tanh, "projected": True}, ValueError, "Leave out policy"),
        ({"params": np.where(MASK, 0, -np.inf)}, ValueError, "params is -inf"),
        ({"start": POLICY}, TypeError, "start must be a result"),
        ({"objective": lambda mdp, gamma, occupancy: occupancy}, ValueError, "one number"),
    ],
)
def test_bad_input_is_refused(mdp, options, error, message):
    with pytest.raises(error, match=message):
        optimize_policy(mdp, **{"gamma": GAMMA, "steps": 1, **options})


def test_natural_gradients_are_refused_for_lbfgs():
    with pytest.raises(ValueError, match="true gradients"):
        jm.optimize_policy(
            jm.MDP([[[1.0]]], [1]), 0.5, steps=1, optimizer=optax.lbfgs(), natural=True
        )


@pytest.mark.thorough
def test_steps_that_follow_signs_have_no_silent_derivative(mdp):
    def run(shift, **options):
        shifted = jm.MDP(TRANSITIONS, REWARDS + shift * np.eye(5, 3))
        return optimize_policy(shifted, GAMMA, steps=100, **options)

    def slopes(**options):
        return jax.jvp(lambda shift: run(shift, **options)[:3], (0.0,), (1.0,))[1]

    soft = {"objective": objectives.entropy_regularized(0.3)}
    policy, _, value = slopes(**soft)
    assert np.isnan(policy).all()
    assert_close(value, (run(1e-3, **soft).value - run(-1e-3, **soft).value) / 2e-3, 1e-4)
    assert not slopes()[0].any()
    assert np.isnan(slopes(optimizer=optax.sign_sgd(0.01))[0]).all()


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.sam(optax.adam(0.3), optax.sgd(0.01), opaque_mode=True),
        optax.lookahead(optax.adam(0.3), 5, 0.5),
        optax.contrib.sophia(0.1),
        optax.polyak_sgd(100.0, f_min=-best_return()),
    ],
    ids=["sam", "lookahead", "sophia", "polyak"],
)
@pytest.mark.thorough
def test_optimizers_that_need_more_than_a_gradient(mdp, optimizer):
    assert_close(
        optimize_policy(mdp, GAMMA, steps=300, optimizer=optimizer).value, best_return(), 1e-2
    )


@pytest.mark.parametrize("optimizer", [optax.polyak_sgd(), optax.contrib.momo()])
def test_a_false_lower_bound_on_the_loss_is_reported(optimizer):
    with pytest.raises(ValueError, match="f_min"):
        optimize_policy(jm.MDP(TRANSITIONS, REWARDS + 5), GAMMA, steps=5, optimizer=optimizer)


def test_an_equinox_module_as_params(mdp):
    equinox = pytest.importorskip("equinox")
    network = equinox.nn.MLP(5, 3, 8, 1, key=jax.random.key(0))
    options = {"params": network, "policy": lambda network: jax.vmap(network)(np.eye(5))}
    result = optimize_policy(mdp, GAMMA, steps=300, **options)
    assert_close(result.value, best_return(), 1e-3)
    assert_close(jax.nn.softmax(result.params(np.eye(5)[0])), result.policy[0])


def test_a_huge_penalty_spoils_no_other_state(float32):
    # State 0 pays the penalty for one action. The others, which never reach it, are as before.
    transitions = np.zeros((6, 3, 6))
    transitions[0, :, 1], transitions[1:, :, 1:] = 1, TRANSITIONS
    rewards = np.vstack([[-1e20, 1, 0], REWARDS])
    mdp, gamma, uniform = jm.MDP(transitions, rewards), 0.996, np.full((5, 3), 1 / 3)
    values = oracle.values(TRANSITIONS, REWARDS, gamma, uniform)
    advantages = REWARDS + gamma * TRANSITIONS @ values - values[:, None]
    step = optimize_policy(mdp, gamma, steps=1, optimizer=SGD, natural=True).params
    np.testing.assert_allclose((1 - gamma) * step[1:], advantages, atol=1e-4)
    best = oracle.optimal_values(TRANSITIONS, REWARDS, gamma)
    reached = optimize_policy(mdp, gamma, steps=100).value
    assert_close(reached, (best.sum() + 1 + gamma * best[0]) / 6, 1e-5)


def test_dead_ends_are_refused():
    mdp = jm.MDP([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[1, 2], [-np.inf, -np.inf]])
    with pytest.raises(ValueError, match="Every reward in state 1 is -inf"):
        optimize_policy(mdp, GAMMA, steps=1)
    with pytest.raises(ValueError, match="Every reward in state 1 is -inf"):
        objectives.state_entropy(mdp, GAMMA, np.full((2, 2), 0.25))
    assert np.isnan(jax.jit(lambda mdp: optimize_policy(mdp, GAMMA, steps=1).value)(mdp))
