"""Imported environments, against their own tables and against playing them."""

import subprocess
import sys

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv

import jaxmdp as jm
from tests.oracle import assert_close


class Tabular(gym.Env):
    def __init__(self, table, start=None):
        self.P = table
        self.observation_space = gym.spaces.Discrete(len(table))
        self.action_space = gym.spaces.Discrete(len(table[0]))
        if start is not None:
            self.initial_state_distrib = np.array(start, float)


def best_values(env, gamma, steps):
    """Backups on the environment's own table, in which nothing follows a terminated flag."""
    table, shape = env.unwrapped.P, (env.observation_space.n, env.action_space.n)
    listed = [(s, a, *outcome) for s, a in np.ndindex(shape) for outcome in table[s][a]]
    states, actions, chances, successors, rewards, ends = map(np.array, zip(*listed, strict=True))
    values = np.zeros(shape[0])
    for _ in range(steps):
        action_values = np.zeros(shape)
        gains = rewards + gamma * ~ends * values[successors]
        np.add.at(action_values, (states, actions), chances * gains)
        values = action_values.max(axis=1)
    return values


@pytest.mark.parametrize(
    ("name", "gamma", "expected"),
    [
        ("Taxi-v4", 0.9, -1.2633230990),  # 22.19 if play goes on after the drop-off.
        ("CliffWalking-v1", 0.9, -(1 - 0.9**13) / 0.1),  # Thirteen steps along the edge.
        ("FrozenLake-v1", 0.99, 0.5420259320),  # 0.3853 if a repeated successor is overwritten.
        ("FrozenLake-v1", 1, 14 / 17),
    ],
)
def test_optimal_return_from_the_start(name, gamma, expected):
    mdp = jm.from_gymnasium(gym.make(name))
    assert_close(mdp.initial @ jm.solve(mdp, gamma).values, expected)


@pytest.mark.parametrize(
    ("name", "options", "terminal", "time_limit"),
    [
        ("FrozenLake-v1", {"reward_schedule": (5, -3, -1)}, [5, 7, 11, 12, 15], 100),
        ("FrozenLake-v1", {"success_rate": 1, "max_episode_steps": 7}, [5, 7, 11, 12, 15], 7),
        ("CliffWalking-v1", {"is_slippery": True}, [47], None),
        ("Taxi-v4", {"is_rainy": True}, [0, 85, 410, 475], 200),
    ],
)
def test_variants_keep_their_states_and_start(name, options, terminal, time_limit):
    env = gym.make(name, **options)
    mdp = jm.from_gymnasium(env)
    assert (mdp.num_states, mdp.time_limit) == (env.observation_space.n, time_limit)
    assert np.flatnonzero(mdp.terminal).tolist() == terminal
    assert_close(mdp.initial, env.unwrapped.initial_state_distrib)
    starts = np.flatnonzero(mdp.initial)
    assert_close(np.asarray(jm.solve(mdp, 0.9).values)[starts], best_values(env, 0.9, 300)[starts])


def test_a_solved_policy_earns_the_predicted_return_within_the_time_limit():
    env = gym.make("FrozenLake-v1")
    mdp = jm.from_gymnasium(env)
    solution = jm.solve(mdp, 1, horizon=mdp.time_limit)
    predicted, actions = float(mdp.initial @ solution.values[0]), np.asarray(solution.actions)
    assert_close(predicted, 0.7441902878)
    assert round(predicted, 2) == 0.74  # The optimum noted where Gymnasium registers it.

    episodes, earned = 1500, 0
    for seed in range(episodes):
        state, _ = env.reset(seed=seed)
        for by_state in actions:
            state, reward, terminated, truncated, _ = env.step(by_state[state])
            earned += reward
            if terminated or truncated:
                break
    # Four standard errors are 0.045, which leaves out the 14/17 of unlimited play.
    assert abs(earned / episodes - predicted) < 4 * np.sqrt(predicted * (1 - predicted) / episodes)


def test_each_taxi_episode_earns_the_value_of_its_start():
    env = gym.make("Taxi-v4")
    solution = jm.solve(jm.from_gymnasium(env), 0.9)
    values, actions = np.asarray(solution.values), np.asarray(solution.actions)
    for seed in range(50):
        (state, _), over = env.reset(seed=seed), False
        owed = values[state]
        while not over:
            state, reward, terminated, truncated, _ = env.step(actions[state])
            owed, over = (owed - reward) / 0.9, terminated or truncated
        assert abs(owed) < 1e-6


def test_rollouts_pay_the_reward_of_the_transition_taken():
    env = gym.make("CliffWalking-v1", is_slippery=True)
    rightwards = np.ones(48, int)
    path = jm.rollout(jax.random.key(0), jm.from_gymnasium(env), rightwards, horizon=60)
    states, rewards = path.states.tolist(), path.rewards.tolist()
    assert {-1, -100} <= set(rewards)
    for state, next_state, reward in zip(states, states[1:], rewards, strict=False):
        listed = [(47, 0)] if state == 47 else [o[1:3] for o in env.unwrapped.P[state][1]]
        assert (next_state, reward) in listed


def test_one_end_state_is_added_where_an_episode_may_end_or_play_on():
    # State 1 pays 1 and returns to itself, ending half the time. State 0 may also end in itself.
    table = [[[(0.5, 1, 0, False), (0.5, 0, 4, True)]], [[(0.5, 1, 1, False), (0.5, 1, 1, True)]]]
    mdp = jm.from_gymnasium(Tabular(table, [1, 0]))
    assert mdp.terminal.tolist() == [False, False, True]
    assert mdp.initial.tolist() == [1, 0, 0]
    assert_close(jm.values(mdp, 1, [0, 0, 0]), [3, 2, 0])


def test_an_entry_that_no_episode_makes_adds_no_end_state():
    # Only the unreachable state 2, and an outcome of probability 0, enter state 1 without ending.
    table = [[[(1, 1, 5, True), (0, 1, 0, False)]], [[(1, 0, 9, False)]], [[(1, 1, 0, False)]]]
    mdp = jm.from_gymnasium(Tabular(table), initial=0)
    assert mdp.terminal.tolist() == [False, True, False]
    assert mdp.rewards.tolist() == [[5], [0], [0]]
    assert jm.from_gymnasium(Tabular(table), initial=2).terminal.tolist() == [False] * 3 + [True]


def test_wrappers_that_only_watch_pass_and_the_tightest_limit_counts():
    class Named(gym.Wrapper):
        title = "ice"

    env = wrappers.TimeLimit(Named(wrappers.TimeLimit(FrozenLakeEnv(), 30)), 50)
    assert jm.from_gymnasium(wrappers.RecordEpisodeStatistics(env)).time_limit == 30


class Windy(FrozenLakeEnv):
    def step(self, action):
        return super().step(0)


class Dropped(FrozenLakeEnv):
    def reset(self, **options):
        self.s = 3
        return 3, {}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle_passenger=True"),
        (lambda: gym.make("Blackjack-v1"), "no transition table"),
        (lambda: wrappers.TimeLimit(wrappers.ClipReward(FrozenLakeEnv(), 0, 0.5), 9), "ClipReward"),
        (lambda: wrappers.StickyAction(FrozenLakeEnv(), 0.5), "StickyAction"),
        (lambda: wrappers.FlattenObservation(FrozenLakeEnv()), "FlattenObservation"),
        (Windy, "replaces the step"),
        (Dropped, "Pass initial"),
        (lambda: Tabular([[[(1, 0, 0, False)]]]), "Pass initial"),
        (lambda: Tabular([[[(1, -1, 0, False)]]], [1]), r"P\[0\]\[0\] leads to state -1"),
        (lambda: Tabular([[[(1, 0, 0)]]], [1]), r"P\[0\]\[0\] must be a list"),
        (lambda: Tabular([[[(0.5, 0, 0, False)]]], [1]), "state 0, action 0 sum to 0.5"),
    ],
)
def test_refusals_give_the_reason(make, reason):
    with pytest.raises(ValueError, match=reason):
        jm.from_gymnasium(make())


def test_a_name_is_not_an_environment():
    with pytest.raises(TypeError, match=r"gymnasium\.make"):
        jm.from_gymnasium("FrozenLake-v1")


def test_a_missing_gymnasium_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(ImportError, match=r"jaxmdp\[gymnasium\]"):
        jm.from_gymnasium(None)


def test_importing_the_package_imports_no_extra():
    script = "import jaxmdp, sys; print({'gymnasium', 'pandas', 'matplotlib'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
