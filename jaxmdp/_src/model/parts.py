"""The arrays that a model holds."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmdp._src.kernels import Storage
from jaxmdp._src.support.arrays import (
    is_traced,
    to_host,
)
from jaxmdp._src.support.types import ActionMask, PerAction, PerState, Scalar


class Parts(NamedTuple):
    """The arrays of a model. Masks are floats, so that `jax.grad` accepts a whole dense model."""

    kernel: Storage
    rewards: PerAction
    """Expected rewards: 0 where masked or terminal, and all NaN if traced input was bad."""
    payoffs: Any
    """The reward of each transition, where the model gave one."""
    initial: PerState
    terminal: PerState
    legal: PerAction
    has_default_start: Scalar
    """1 if `initial` was not given, so that it follows any change to `terminal`."""
    dead_ends: PerState
    """1 in a state whose every reward is −inf. Its `rewards` are held as 0."""
    own_rewards: PerAction | None = None
    """If terminal states pay on arrival: what each state pays itself, which `rewards` combines."""

    def given_rewards(self, table: PerAction | None = None) -> PerAction:
        """`rewards`, or another `table` of them, with −inf in the dead ends."""
        table = self.rewards if table is None else table
        xp = np if isinstance(self.dead_ends, np.ndarray) and not is_traced(table) else jnp
        return xp.where(self.dead_ends[..., None] > 0, table - np.inf, table)

    def playable(self) -> ActionMask:
        """The legal actions of the states that are not terminal."""
        return (to_host(self.legal) > 0) & (to_host(self.terminal) == 0)[:, None]

    def paid_on_arrival(self, states: Any, actions: Any, next_states: Any) -> Any:
        """r(s, a, s') of a model that has `own_rewards`."""
        assert self.own_rewards is not None
        prize = jnp.where(self.terminal[next_states] > 0, self.own_rewards[next_states, 0], 0)
        return self.own_rewards[states, actions] + prize
