"""Models from the transition tables of Gymnasium environments."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int
from scipy.sparse.csgraph import dijkstra

from jaxmdp._src.model import MDP
from jaxmdp._src.model.labels import Labels
from jaxmdp._src.model.payoffs import TransitionRewards
from jaxmdp._src.model.states import read_distribution
from jaxmdp._src.model.tables import pack_entries
from jaxmdp._src.support.checks import require
from jaxmdp._src.support.extras import need
from jaxmdp._src.support.types import Input

_BYSTANDERS = (
    "Autoreset",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
)
"""Gymnasium's wrappers that leave the states, actions and rewards of an episode as they are."""


class _Outcomes(NamedTuple):
    states: Int[np.ndarray, "N"]
    actions: Int[np.ndarray, "N"]
    probabilities: Float[np.ndarray, "N"]
    next_states: Int[np.ndarray, "N"]
    rewards: Float[np.ndarray, "N"]
    ends: Bool[np.ndarray, "N"]

    def where(self, keep: Bool[np.ndarray, "N"]) -> "_Outcomes":
        return _Outcomes(*(column[keep] for column in self))


def from_gymnasium(env: Any, *, initial: Input = None) -> MDP:
    """The model of an environment whose `P[s][a]` lists (probability, s', reward, terminated).

    States keep their numbers, and those where episodes end are terminal. If an episode can both
    end in a state and play on from it, its endings go to one added terminal state, the last.
    The environment's limit on steps is the model's `time_limit`: pass it on as `horizon`.

    Args:
        env: one environment with `Discrete` spaces, as `gymnasium.make` returns it.
        initial: a state or a distribution, in place of the environment's `initial_state_distrib`.

    Returns:
        A sparse model.

    Raises:
        ValueError: if there is no table or start, or a wrapper or subclass may not play the table.
        ModuleNotFoundError: without the `gymnasium` extra.

    Example:
        >>> import gymnasium
        >>> from_gymnasium(gymnasium.make("FrozenLake-v1")).terminal.nonzero()[0].tolist()
        [5, 7, 11, 12, 15]
    """
    gymnasium = need("gymnasium", "gymnasium")
    if not isinstance(env, gymnasium.Env):
        raise TypeError(
            f"env must be one environment, as gymnasium.make returns, not {type(env).__name__}."
        )
    core = env.unwrapped
    _check_plays_its_table(core)
    time_limit = _read_wrappers(env, gymnasium)
    num_states, num_actions = _read_spaces(core, gymnasium)
    start = _read_start(core, initial, num_states)
    outcomes = _read_outcomes(core.P, num_states, num_actions)

    is_played = _played_states(outcomes, start)
    is_terminal = np.isin(np.arange(num_states), outcomes.next_states[outcomes.ends]) & ~is_played
    # Some tables move and pay from their terminal states, but no episode gets to use those rows.
    outcomes = outcomes.where(~is_terminal[outcomes.states])
    is_diverted = outcomes.ends & is_played[outcomes.next_states]
    if is_diverted.any():
        start, is_terminal = np.append(start, 0), np.append(is_terminal, True)

    table, lay_out = pack_entries(
        outcomes.states * num_actions + outcomes.actions,
        np.where(is_diverted, num_states, outcomes.next_states),
        outcomes.probabilities,
        (len(start), num_actions),
    )
    rewards = TransitionRewards(lay_out(outcomes.rewards))
    return MDP(table, rewards, initial=start, terminal=is_terminal, time_limit=time_limit)


def _check_plays_its_table(core: Any) -> None:
    name = type(core).__name__
    if not hasattr(core, "P"):
        raise ValueError(
            f"{name} has no transition table P[state][action]. "
            "Describe it with jaxmdp.MDP.from_function or jaxmdp.from_table."
        )
    if getattr(core, "fickle_passenger", False) and getattr(core, "fickle_probability", 1) > 0:
        raise ValueError(
            "With fickle_passenger=True the destination changes inside step, on a flag that is "
            "not part of the state, so the table is not the environment. "
            "Make it with fickle_passenger=False."
        )
    if _overrides(core, "step"):
        raise ValueError(
            f"{name} replaces the step of a Gymnasium environment, so the table it inherits may "
            "not be what it plays. Make the change in its table P, and leave step as it is."
        )


def _overrides(core: Any, method: str) -> bool:
    """Whether `core` subclasses an environment that Gymnasium ships, with its own `method`."""
    shipped = [cls for cls in type(core).__mro__ if cls.__module__.startswith("gymnasium.envs.")]
    return bool(shipped) and getattr(type(core), method) is not getattr(shipped[0], method)


def _read_wrappers(env: Any, gymnasium: Any) -> int | None:
    """The tightest time limit. A wrapper that may change anything else is refused."""
    bystanders = [gymnasium.Wrapper, *(getattr(gymnasium.wrappers, name) for name in _BYSTANDERS)]
    harmless = {(cls.step, cls.reset) for cls in bystanders}
    limits = []
    while isinstance(env, gymnasium.Wrapper):
        if (type(env).step, type(env).reset) not in harmless:
            raise ValueError(
                f"The wrapper {type(env).__name__} may change rewards, actions or observations, "
                "which the table does not show. Pass the environment without that wrapper, and "
                "make the same change to the model with model.replace."
            )
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)  # Its spec is None unless it was registered.
        env = env.env
    return min(limits, default=None)


def _read_spaces(core: Any, gymnasium: Any) -> tuple[int, int]:
    for name in ("observation_space", "action_space"):
        space = getattr(core, name, None)
        if not isinstance(space, gymnasium.spaces.Discrete) or space.start != 0:
            raise ValueError(
                f"The {name} must be Discrete and start at 0, not {space}. "
                "For states or actions with other labels, use jaxmdp.from_table."
            )
    return int(core.observation_space.n), int(core.action_space.n)


def _read_start(core: Any, initial: Input, num_states: int) -> Float[np.ndarray, "S"]:
    if initial is None:
        if not hasattr(core, "initial_state_distrib") or _overrides(core, "reset"):
            raise ValueError(
                f"{type(core).__name__} has no initial_state_distrib that its reset is known to "
                "follow. Pass initial, as a state or a distribution."
            )
        initial = core.initial_state_distrib
    return read_distribution(initial, "initial", num_states, Labels())[0]


def _read_outcomes(table: Any, num_states: int, num_actions: int) -> _Outcomes:
    """Every outcome that can happen."""
    listed: list[tuple] = []
    for state, action in np.ndindex(num_states, num_actions):
        try:
            for probability, next_state, reward, ends in table[state][action]:
                listed.append((state, action, probability, next_state, reward, ends))
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"P[{state}][{action}] must be a list of (probability, next state, reward, "
                "terminated). It may be empty only where episodes end."
            ) from error
    columns = _Outcomes(*np.array(listed, float).reshape(-1, len(_Outcomes._fields)).T)
    found = columns.where(columns.probabilities != 0)
    require(
        np.isin(found.next_states, np.arange(num_states)),
        lambda i: (
            f"P[{found.states[i]:.0f}][{found.actions[i]:.0f}] leads to state "
            f"{found.next_states[i]:g}, but states run from 0 to {num_states - 1}."
        ),
    )
    return _Outcomes(*map(np.astype, found, (int, int, float, int, float, bool), strict=False))


def _played_states(outcomes: _Outcomes, start: Float[np.ndarray, "S"]) -> Bool[np.ndarray, "S"]:
    """The states in which some episode takes an action."""
    moves = outcomes.where(~outcomes.ends)
    graph = scipy.sparse.csr_matrix(
        (np.ones(len(moves.states)), (moves.states, moves.next_states)), shape=(len(start),) * 2
    )
    return np.isfinite(dijkstra(graph, indices=np.flatnonzero(start), min_only=True))
