import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial import polynomial

import jaxmdp as jm
from tests import oracle
from tests.oracle import assert_close


def fork(first, second, *, ends=(0, 0)):
    """State 0 chooses between two streams of rewards. Each then pays its `ends` for ever."""
    num_states = len(first) + len(second) + 1
    next_states = np.tile(np.arange(1, num_states + 1)[:, None], 2)
    next_states[0, 1] = len(first) + 1
    next_states[[len(first), -1]] = [[len(first)], [num_states - 1]]
    rewards = np.tile(np.r_[first, ends[0], second[1:], ends[1]][:, None], 2).astype(float)
    rewards[0, 1] = second[0]
    return jm.MDP(np.eye(num_states)[next_states], rewards)


def with_roots(roots):
    """Action 0 leads by the polynomial in γ that has these roots."""
    return fork(polynomial.polyfromroots(roots), [0])


def assert_optimal(path, transitions, rewards, legal):
    """In fractions, each policy is optimal next to both ends of its interval, and no further."""
    transitions, rewards = oracle.exact_distributions(transitions), oracle.fractions(rewards)

    def is_optimal(actions, gamma):
        policy = np.eye(rewards.shape[1], dtype=object)[np.asarray(actions)]
        values = oracle.exact_values(transitions, rewards, gamma, policy)
        table = rewards + gamma * (transitions @ values)
        return (table <= values[:, None])[legal].all()

    edges = oracle.fractions(np.r_[0, path.breakpoints, 1])
    for k, actions in enumerate(path.actions):
        assert legal[np.arange(len(legal)), actions].all()
        start, width = edges[k], edges[k + 1] - edges[k]
        for share in oracle.fractions([1e-8, 0.2, 0.4, 0.6, 0.8, 1 - 1e-8]):
            assert is_optimal(actions, start + share * width)
        if k:
            assert not is_optimal(path.actions[k - 1], start + width / 10**6)
    assert is_optimal(path.actions[-1], 1 - oracle.fractions(1e-40).item())


def test_puterman_switches_at_ten_elevenths_in_every_storage(either_float):
    next_states = np.array([[[0, 1], [1, 1]], [[1, 1], [1, 1]]])
    rewards, options = np.array([[5, 10], [-1, 0]]), {"action_mask": [[1, 1], [1, 0]]}

    def step(_, state, action, outcome):
        return (
            jnp.array(next_states)[state, action, outcome],
            0.5,
            jnp.array(rewards)[state, action],
        )

    for mdp in (
        jm.MDP(np.eye(2)[next_states].mean(axis=2), rewards, **options),
        jm.MDP(jm.Sparse(next_states, np.full((2, 2, 2), 0.5)), rewards, **options),
        jm.MDP.from_function(step, 2, 2, 2, tabulate=False, **options),
    ):
        path = jm.discount_path(mdp)
        assert_close(path.breakpoints, [10 / 11], 1e-14)
        assert path.actions.tolist() == [[1, 0], [0, 0]]
        np.testing.assert_array_equal(path.policies, np.eye(2)[path.actions])
    assert "breakpoints: [0.909091]" in repr(path)


@pytest.mark.parametrize("kind", ["generic", "tied"])
def test_random_models_against_fractions(kind):
    found = 0
    for seed in range(25):
        random = np.random.default_rng(seed)
        transitions, rewards, _ = oracle.random_mdp(seed, branching=1 + seed % 2)
        if kind == "tied":
            transitions = np.eye(5)[random.integers(5, size=(1 + seed % 2, 5, 3))].mean(axis=0)
            rewards = random.integers(-2, 3, (5, 3)).astype(float)
        legal = (random.random((5, 3)) < 0.8) | (np.arange(3) == seed % 3)
        terminal = [0] * (seed % 3 == 0)
        transitions[terminal], rewards[terminal] = np.eye(5)[0], 0
        path = jm.discount_path(jm.MDP(transitions, rewards, action_mask=legal, terminal=terminal))
        assert_optimal(path, transitions, rewards, legal)
        found += len(path.breakpoints)
    assert found >= 15


def test_a_policy_leaves_and_comes_back_within_a_millionth():
    roots = [0.5, 0.5 + 2.0**-20]
    path = jm.discount_path(with_roots(roots))
    assert_close(path.breakpoints, roots, 1e-9)
    assert path.actions[:, 0].tolist() == [0, 1, 0]


def test_five_switches_in_one_state(either_float):
    roots = [0.125, 0.25, 0.5, 0.75, 0.875]
    assert_close(jm.discount_path(with_roots(roots)).breakpoints, roots, 1e-12)


def test_breakpoints_next_to_the_ends():
    assert_close(jm.discount_path(with_roots([1e-20])).breakpoints, [1e-20], 1e-12)
    [late] = jm.discount_path(with_roots([1 - 2.0**-36])).breakpoints
    assert_close(1 - late, 2.0**-36, 1e-4)


def test_a_tiny_gain_wins_in_the_end(either_float):
    # 1 against γ g / (1 − γ).
    [late] = jm.discount_path(fork([1], [0], ends=(0, 2.0**-40))).breakpoints
    assert_close(1 - late, 2.0**-40, 1e-3)
    beyond_floats = jm.discount_path(fork([1], [0], ends=(0, 1e-30)))
    assert beyond_floats.breakpoints.tolist() == [np.nextafter(1, 0)]
    assert beyond_floats.actions[:, 0].tolist() == [0, 1]


def test_a_breakpoint_among_values_of_1e_minus_40():
    path = jm.discount_path(fork([0] * 40 + [1], [0] * 41 + [10]))
    assert_close(path.breakpoints, [0.1], 1e-12)


def test_step_costs_hide_no_distant_goal(float32):
    path = jm.discount_path(fork([-1] * 10 + [0], [-1] * 11 + [999], ends=(-1, -1)))
    assert_close(path.breakpoints, [1e-3], 1e-12)


def test_a_huge_penalty_matters_from_a_tiny_gamma():
    assert_close(jm.discount_path(fork([1, -1e50], [0])).breakpoints, [1e-50], 1e-12)


def test_dead_ends_are_avoided():
    transitions = np.eye(4)[[[1, 2, 3], [1, 1, 1], [2, 2, 2], [3, 3, 3]]]
    path = jm.discount_path(jm.MDP(transitions, [[9, 1, 0], [-np.inf] * 3, [0] * 3, [1] * 3]))
    assert_close(path.breakpoints, [0.5], 1e-12)
    assert path.actions[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("roots", [[0.3, 0.3], [0.7, 0.7], [0], [0, 0, 0], [1], [1, 1]])
def test_a_touch_is_no_breakpoint(either_float, roots, sign):
    lead = sign * polynomial.polyfromroots(roots)
    path = jm.discount_path(fork(lead, [0]))
    assert path.actions[:, 0].tolist() == [int(polynomial.polyval(0.5, lead) < 0)]


def test_a_triple_root_is_one_breakpoint():
    assert_close(jm.discount_path(with_roots([0.3] * 3)).breakpoints, [0.3], 1e-4)


def test_states_that_switch_together_share_a_breakpoint(either_float):
    # Two copies of one fork, whose rewards round differently.
    transitions = np.eye(5)[[[4, 1], [4, 4], [4, 3], [4, 4], [4, 4]]]
    rewards = [[0.3, 0], [0.7, 0.7], [0.9, 0], [2.1, 2.1], [0, 0]]
    assert_close(jm.discount_path(jm.MDP(transitions, rewards)).breakpoints, [3 / 7], either_float)


def test_tol_declares_the_rounding_of_the_inputs():
    # The totals tie, so only rounding can make the later stream win.
    mdp = fork(np.float32([0.7]), np.float32([0.3, 0.4]))
    assert len(jm.discount_path(mdp).breakpoints) == 1
    assert len(jm.discount_path(mdp, tol=1e-7).breakpoints) == 0
    with jax.enable_x64(False):
        assert len(jm.discount_path(mdp).breakpoints) == 0


def test_shortest_paths_are_optimal_throughout(either_float):
    mdp = jm.examples.gridworld([".....", ".....", "..G..", ".....", "....."], step_reward=-0.1)
    assert jm.discount_path(mdp).breakpoints.shape == (0,)


@pytest.mark.parametrize("model", ["garnet", "gridworld"])
def test_larger_models_against_policy_iteration(model):
    if model == "garnet":
        mdp = jm.examples.garnet(50, 4, 3)
    else:
        layout = ["X.....X", ".......", ".X.G.X.", ".......", "X.....X"]
        mdp = jm.examples.gridworld(layout, slip=0.2, step_reward=-0.04, sparse=False)
    path, arrays = jm.discount_path(mdp), (np.asarray(mdp.transitions), np.asarray(mdp.rewards))
    assert len(path.breakpoints) >= 1

    def regret(k, gamma):
        own = oracle.values(*arrays, gamma, np.asarray(path.policies[k]))
        return np.max(oracle.optimal_values(*arrays, gamma) - own) / np.abs(own).max()

    for gamma in np.linspace(0.01, 0.999, 50):
        assert regret(np.searchsorted(path.breakpoints, gamma), gamma) < 1e-12
    for k, gamma in enumerate(path.breakpoints):
        assert max(regret(k, gamma), regret(k + 1, gamma)) < 1e-12
        assert min(regret(k, gamma + 1e-4), regret(k + 1, gamma - 1e-4)) > 1e-12


def test_refusals():
    mdp = with_roots([0.5])
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(jm.discount_path)(mdp)
    with pytest.raises(TypeError, match="needs an MDP"):
        jm.discount_path(jm.MRP([[1]], [1]))
    with pytest.raises(ValueError, match="at most 512 states"):
        jm.discount_path(jm.examples.exploration_chain(513))
    with pytest.raises(ValueError, match="tol is a relative error"):
        jm.discount_path(mdp, tol=-1)
