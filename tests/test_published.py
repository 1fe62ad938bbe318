"""Figures that others have printed, each checked to the digits they printed."""

from pathlib import Path

import numpy as np
import pytest

import jaxmdp as jm
from tests.oracle import assert_close

BUS_COUNTS = Path(__file__).parents[1] / "experiments" / "data" / "bus_engine_counts.csv"


def assert_printed(actual, printed):
    """Within half a unit of the last digit that any of the figures shows."""
    figures = printed.split()
    decimals = max(len(figure.partition(".")[2]) for figure in figures)
    expected = np.array(figures, float)
    assert np.size(actual) == len(expected)
    np.testing.assert_allclose(np.ravel(actual), expected, rtol=0, atol=0.5 * 10.0**-decimals)


def path_return(mrp, states, gamma):
    return jm.discounted_return(np.asarray(mrp.rewards)[states], gamma)


class TestMarsRover:
    """Stanford CS234 (winter 2019), the slides of lecture 2."""

    def test_values(self):
        values = jm.values(jm.examples.mars_rover(), 0.5)
        assert_printed(values, "1.53 0.37 0.13 0.22 0.85 3.59 15.31")

    def test_returns(self):
        paths = [3, 4, 5, 6], [3, 3, 4, 3], [3, 2, 1, 0]
        returns = [path_return(jm.examples.mars_rover(), path, 0.5) for path in paths]
        assert_close(returns, [1.25, 0, 0.125])


class TestHandsOn:
    """Hands-on Reinforcement Learning, the notebook of chapter 3 (boyu-ai/Hands-on-RL)."""

    def test_return(self):
        assert_close(path_return(jm.examples.hands_on_mrp(), [0, 1, 2, 5], 0.5), -2.5)

    def test_reward_process(self):
        values = jm.values(jm.examples.hands_on_mrp(), 0.5)
        assert_printed(values, "-2.01950168 -2.21451846 1.16142785 10.53809283 3.58728554 0")

    def test_decision_process(self):
        values = jm.values(jm.examples.hands_on_mdp(), 0.5, np.full((5, 2), 0.5))
        assert_printed(values, "-1.22555411 -1.67666232 0.51890482 6.0756193 0")

    @pytest.mark.parametrize(
        ("first_action", "exact"),
        [([0.5] * 5, 5 / 52), ([0.6, 0.3, 0.5, 0.1, 0.5], 0.20064356797002358)],
    )
    def test_occupancy(self, first_action, exact):
        # The notebook prints 0.1126 and 0.2320. Those are sampled, and divide each step by the
        # episodes still running, so they do not tend to the occupancy. These are recomputed.
        policy = np.stack([first_action, np.subtract(1, first_action)], axis=1)
        assert_close(jm.occupancy(jm.examples.hands_on_mdp(), 0.5, policy)[3, 1], exact)


class TestSuttonBarto:
    """Reinforcement Learning: An Introduction, 2nd edition; digits from public transcriptions."""

    @pytest.fixture
    def jumps(self):
        """Bumping into the edge costs 1, and two cells jump down the grid, paying 10 and 5."""
        next_states = np.array(jm.examples.gridworld(["....."] * 5).transitions.next_states)
        rewards = -1.0 * (next_states[..., 0] == np.arange(25)[:, None])
        next_states[1], rewards[1], next_states[3], rewards[3] = 21, 10, 13, 5
        return jm.MDP(jm.Sparse(next_states, np.ones(next_states.shape)), rewards)

    @pytest.fixture
    def corners(self):
        return jm.examples.gridworld(["G...", "....", "....", "...G"], rewards={}, step_reward=-1)

    def test_figure_3_2(self, jumps):
        printed = """
             3.3  8.8  4.4  5.3  1.5
             1.5  3.0  2.3  1.9  0.5
             0.1  0.7  0.7  0.4 -0.4
            -1.0 -0.4 -0.4 -0.6 -1.2
            -1.9 -1.3 -1.2 -1.4 -2.0"""
        assert_printed(jm.values(jumps, 0.9, np.full((25, 4), 0.25)), printed)

    def test_figure_3_5(self, jumps):
        printed = """
            22.0 24.4 22.0 19.4 17.5
            19.8 22.0 19.8 17.8 16.0
            17.8 19.8 17.8 16.0 14.4
            16.0 17.8 16.0 14.4 13.0
            14.4 16.0 14.4 13.0 11.7"""
        assert_printed(jm.solve(jumps, 0.9).values, printed)

    def test_figure_4_1(self, corners):
        exact = [0, -14, -20, -22, -14, -18, -20, -20, -20, -20, -18, -14, -22, -20, -14, 0]
        assert_close(jm.values(corners, 1, np.full((16, 4), 0.25)), exact)

    def test_figure_4_1_after_three_sweeps(self, corners):
        printed = """
             0.0 -2.4 -2.9 -3.0
            -2.4 -2.9 -3.0 -2.9
            -2.9 -3.0 -2.9 -2.4
            -3.0 -2.9 -2.4  0.0"""
        sweeps = jm.evaluate(corners, 1, np.full((16, 4), 0.25), method="iterative", max_steps=3)
        assert_printed(sweeps.values, printed)
        assert not sweeps.converged


def test_puterman_two_states():
    """Puterman's example, as QuantEcon documents it."""
    mdp = jm.MDP.from_pairs([0, 0, 1], [0, 1, 0], [[0.5, 0.5], [0, 1], [0, 1]], [5, 10, -1])
    assert_printed(jm.solve(mdp, 0.95).values, "-8.57142857 -20")


def test_forest():
    """The docstrings of pymdptoolbox 4.0b3."""
    forest = jm.examples.forest()
    assert_close(jm.solve(forest, 0.9).values, [26.244, 29.484, 33.484])
    assert_close(jm.solve(forest, 0.9, horizon=3).values[0], [2.6973, 5.9373, 9.9373])


def test_de_moor_ordering_policy():
    """De Moor et al. (2022), Figure 3 for life 2 and LIFO, as mdpax's test data tabulates it."""
    orders = jm.solve(jm.examples.inventory(life=2, lead=1, issuing="lifo"), 0.99).actions
    by_fresh_stock = [3, 3, 3, 2, 1, 0, 0, 0, 0]  # The same for any old stock from 0 to 8.
    assert np.reshape(orders, (11, 11))[:9, :9].T.tolist() == [by_fresh_stock] * 9


def test_rust_likelihood():
    """Rust (1987), bus group 4 with linear costs, as ruspy (OpenSourceEconomics) records it."""
    rows = [line for line in BUS_COUNTS.read_text().splitlines() if not line.startswith("#")]
    counts = np.loadtxt(rows[1:], delimiter=",")[:, 1:]
    solution = jm.solve(jm.examples.bus_engine(10.0750, 2.2930), 0.9999, temperature=1)
    assert_printed(-(counts * solution.log_policy).sum(), "163.584")
