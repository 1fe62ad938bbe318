"""Small models whose values have been printed elsewhere."""

import numpy as np

from jaxmdp._src.model import MDP, MRP, Sparse
from jaxmdp._src.support.checks import check_count


def mars_rover() -> MRP:
    """The seven-state random walk of Stanford's CS234, which pays 1 and 10 at its two ends.

    Returns:
        A dense MRP.

    Example:
        >>> mars_rover()
        MRP(7 states, dense; rewards [1, 0, 0, 0, 0, 0, 10])
    """
    transitions = 0.4 * (np.eye(7, k=1) + np.eye(7, k=-1))
    transitions += np.diag(1 - transitions.sum(axis=1))
    return MRP(transitions, [1, 0, 0, 0, 0, 0, 10])


def hands_on_mrp() -> MRP:
    """The six-state reward process in chapter 3 of Hands-on Reinforcement Learning.

    Returns:
        A dense MRP whose last state is terminal.

    Example:
        >>> hands_on_mrp()
        MRP(6 states, dense, 1 terminal; rewards [-1, -2, -2, 10, 1, 0])
    """
    transitions = np.zeros((6, 6))
    transitions[0, [0, 1]] = 0.9, 0.1
    transitions[1, [0, 2]] = 0.5, 0.5
    transitions[2, [3, 5]] = 0.6, 0.4
    transitions[3, [4, 5]] = 0.3, 0.7
    transitions[4, [1, 2, 3]] = 0.2, 0.3, 0.5
    return MRP(transitions, [-1, -2, -2, 10, 1, 0], terminal=[5])


def hands_on_mdp() -> MDP:
    """The five-state decision process in chapter 3 of Hands-on Reinforcement Learning.

    Returns:
        A dense MDP with two actions, whose last state is terminal.

    Example:
        >>> hands_on_mdp().rewards[3].tolist()
        [10.0, 1.0]
    """
    transitions = np.eye(5)[[[0, 1], [0, 2], [3, 4], [4, 4], [4, 4]]]
    transitions[3, 1] = 0, 0.2, 0.4, 0.4, 0
    return MDP(transitions, [[-1, 0], [-1, -2], [-2, 0], [10, 1], [0, 0]], terminal=[4])


def forest(
    num_states: int = 3, *, wait_reward: float = 4, cut_reward: float = 2, fire: float = 0.1
) -> MDP:
    """The forest of the MDP toolboxes. The state is its age, which a fire or a cut resets.

    Cutting pays 1, except at the first age. At the last age the two actions pay `wait_reward` and
    `cut_reward`.

    Args:
        num_states: the number of ages, at least 2.
        wait_reward: for waiting at the last age.
        cut_reward: for cutting at the last age.
        fire: the chance of a fire while waiting.

    Returns:
        A sparse model with the actions "wait" and "cut".

    Example:
        >>> forest().rewards.tolist()
        [[0.0, 0.0], [0.0, 1.0], [4.0, 2.0]]
    """
    ages = np.arange(check_count(num_states, "num_states", 2))
    next_states = np.zeros((num_states, 2, 2), int)
    next_states[:, 0, 1] = np.minimum(ages + 1, num_states - 1)
    probabilities = np.broadcast_to([[fire, 1 - fire], [1, 0]], next_states.shape)
    rewards = np.outer(ages > 0, [0.0, 1.0])
    rewards[-1] = wait_reward, cut_reward
    return MDP(Sparse(next_states, probabilities), rewards, action_labels=["wait", "cut"])
