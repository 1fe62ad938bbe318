"""The models that are timed. Each takes its size, and a NumPy generator for its details."""

import math
from typing import NamedTuple

import numpy as np
import scipy

import jaxmdp as jm


class Table(NamedTuple):
    """A sparse model in NumPy, which jaxmdp and its peers each read in their own form."""

    next_states: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray
    terminal: np.ndarray

    @classmethod
    def of(cls, mdp):
        arrays = (
            mdp.transitions.next_states,
            mdp.transitions.probabilities,
            mdp.rewards,
            mdp.terminal,
        )
        return cls(*map(np.asarray, arrays))

    def mdp(self, **options) -> jm.MDP:
        transitions = jm.Sparse(self.next_states, self.probabilities)
        return jm.MDP(transitions, self.rewards, terminal=self.terminal, **options)

    def matrix(self) -> scipy.sparse.csr_array:
        """P with a row for each state and action. The rows of terminal states are empty."""
        chances = self.probabilities * ~self.terminal[:, None, None]
        pairs = np.repeat(np.arange(self.rewards.size), chances.shape[-1])
        entries = chances.ravel(), (pairs, self.next_states.ravel())
        matrix = scipy.sparse.csr_array(entries, (self.rewards.size, len(self.rewards)))
        matrix.eliminate_zeros()
        return matrix

    def shuffled(self, random):
        """The same model with its states numbered at random, so that no solver gains by order."""
        order = random.permutation(len(self.rewards))
        next_states, *rest = (part[order] for part in self)
        return Table(np.argsort(order)[next_states], *rest)


def garnet(size, random, actions=4, branching=5, *, sparse=False) -> jm.MDP:
    seed = int(random.integers(2**31))
    return jm.examples.garnet(size, actions, min(branching, size), seed=seed, sparse=sparse)


def policies(mdp, count, random) -> np.ndarray:
    return random.dirichlet(np.ones(mdp.num_actions), (count, mdp.num_states))


def gammas(count) -> np.ndarray:
    """The hardest comes first, so that a peer's slice includes it."""
    return 1 - np.geomspace(0.001, 0.5, count)


def cycle(size, random) -> jm.MDP:
    order = random.permutation(size)
    transitions = np.zeros((size, 1, size))
    transitions[order, 0, np.roll(order, 1)] = 1
    return jm.MDP(transitions, random.random(size))


def grid(size, random, prizes=5) -> Table:
    """It slips sideways with probability 0.2, pays in a few scattered cells, and never ends."""
    side, names = math.isqrt(size), list("abcde"[:prizes])
    cells = np.full(side * side, ".")
    cells[random.choice(len(cells), prizes, replace=False)] = names
    rewards = dict(zip(names, np.linspace(1, 0.6, prizes), strict=True))
    layout = map("".join, cells.reshape(side, side))
    return Table.of(jm.examples.gridworld(layout, rewards=rewards, slip=0.2)).shuffled(random)


def protocol(size, random) -> Table:
    """A sender counts down a back-off timer, and then sends a frame at low or high power.

    A busy channel holds the timer. After six losses a frame is dropped at a cost, but one frame in
    twenty is essential and starts again. Those are the only cycles longer than one step.
    """
    frames = max(2, size // 96)
    frame, losses, timer = np.indices((frames, 6, 16)).reshape(3, -1)
    state, end = np.arange(96 * frames), 96 * frames
    is_last, is_waiting = losses == 5, (timer > 0)[:, None, None]
    is_dropped = is_last & (frame % 20 > 0)
    next_frame = 96 * (frame + 1)
    retry = np.where(is_dropped, next_frame, 96 * frame + 16 * ((losses + 1) % 6))
    sent = np.stack([next_frame + 3, next_frame + 15, retry + 7, retry + 15], axis=1).clip(max=end)
    waited = state[:, None] - [1, 1, 0, 0]
    next_states = np.where(is_waiting, waited[:, None], sent[:, None]).repeat(2, axis=1)
    loss = random.uniform(0.2, 0.6, (frames, 1))[frame] * [1, 0.4]
    failure = np.where(is_waiting, 0.1, loss[..., None])
    chances = np.where([True, True, False, False], 1 - failure, failure) / 2
    cost = 1 + (timer == 0)[:, None] * ([0, 5] + 100 * is_dropped[:, None] * loss)
    ending = np.full((1, 2, 4), end), np.full((1, 2, 4), 0.25), np.zeros((1, 2))
    parts = map(np.concatenate, zip((next_states, chances, -cost), ending, strict=True))
    return Table(*parts, np.arange(end + 1) == end).shuffled(random)


def _two_counters(side, moves, rates, rewards) -> Table:
    """Each move changes a pair of counters at its rate, unless that would take one out of range."""
    here = np.indices((side, side)).reshape(2, -1).T[:, None]
    there = here + np.array([*moves, (0, 0)])
    is_inside = ((there >= 0) & (there < side)).all(axis=-1, keepdims=True)
    next_states = np.where(is_inside, there, here) @ [side, 1]
    total = np.sum(rates, axis=1)
    chances = np.column_stack([rates, total.max() - total]) / total.max()
    arrays = np.broadcast_arrays(next_states[:, None], chances)
    return Table(*arrays, rewards(*here.T[:, 0, :, None]), np.zeros(side * side, bool))


def tandem_queue(size, random) -> Table:
    """Jobs pass through two stations. An extra server can be hired for either, or for both."""
    hired = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    rates = np.column_stack([np.full(4, random.uniform(0.95, 1.05)), 0.8 + 0.6 * hired])

    def rewards(first, second):
        return -1 - first - 1.5 * second - 25 * hired.sum(axis=1)

    moves = (1, 0), (-1, 1), (0, -1)
    return _two_counters(math.isqrt(size), moves, rates, rewards).shuffled(random)


def two_time_scales(size, random) -> Table:
    """A stock that turns over quickly, beside wear that changes some 10,000 times more slowly."""
    slow = 10 ** random.uniform(-4.5, -3.5)
    moves, rates = [(1, 0), (-1, 0), (0, 1), (0, -1)], [[1, 1.05, slow, 1.2 * slow]]
    table = _two_counters(math.isqrt(size), moves, rates, lambda stock, wear: 1.0 + stock + wear)
    return table.shuffled(random)


def autoregression(size, persistence):
    """A grid of three standard deviations each way, and a Gaussian AR(1) process on it."""
    points = np.linspace(-3, 3, size)
    chain = scipy.stats.norm.pdf(points, persistence * points[:, None], (1 - persistence**2) ** 0.5)
    return points, chain / chain.sum(axis=1, keepdims=True)


def savings(size, random):
    """The model, its utility of [wealth, income, next wealth], and its chain of incomes."""
    incomes = math.isqrt(size // 2)
    shocks, chain = autoregression(incomes, random.uniform(0.85, 0.95))
    wealth = np.linspace(0, 8, 2 * incomes)
    eaten = (1.015 * wealth[:, None] + np.exp(shocks / 4))[..., None] - wealth
    utility = np.where(eaten > 0, 2 * np.sqrt(np.abs(eaten)), -np.inf)
    after = np.arange(len(wealth)) * incomes + np.arange(len(wealth) * incomes)[:, None] % incomes
    transitions = jm.PostDecision(after, jm.Kronecker(len(wealth), chain))
    return jm.MDP(transitions, utility.reshape(-1, len(wealth))), utility, chain


def inventory(levels, random):
    """The model, its profit of [stock, stock after ordering], and its chain from there."""
    mean, stock = levels * random.uniform(0.04, 0.06), np.arange(levels)
    then = scipy.stats.poisson.pmf(stock[:, None] - stock, mean)
    then[:, 0] = scipy.stats.poisson.sf(stock - 1, mean)
    left, ordered = then @ stock, stock - stock[:, None]
    profit = 5 * (stock - left) - 0.2 * left - 2 * ordered - 2 * mean * (ordered > 0)
    profit = np.where(ordered >= 0, profit, -np.inf)
    return jm.MDP(jm.PostDecision(np.indices(profit.shape)[1], then), profit), profit, then


def firm(capitals, demands, costs):
    """The chains, `after` and rewards of a firm that adjusts its capital under two shocks."""
    demand, demand_chain = autoregression(demands, 0.9)
    cost, cost_chain = autoregression(costs, 0.8)
    capital, shock = np.indices((capitals, demands * costs)).reshape(2, -1, 1)
    moves = np.array([-20, -3, 0, 3, 20])
    after = np.clip(capital + moves, 0, capitals - 1) * demands * costs + shock
    margin = np.exp(0.2 * demand[:, None] - 0.1 * cost).ravel()[shock]
    rewards = margin * np.sqrt(capital + 1) - 0.025 * capital - 0.002 * moves**2
    return (demand_chain, cost_chain), after.astype(np.int32), rewards
