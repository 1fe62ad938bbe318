"""How an agent chooses from a table of action values: the best, or by a softmax."""

import jax
import jax.numpy as jnp
from jax.scipy.special import entr

from jaxmdp._src.bellman.problem import average
from jaxmdp._src.kernels.kernel import over_actions
from jaxmdp._src.model import Model
from jaxmdp._src.model.policy import even_over
from jaxmdp._src.support.types import (
    ActionMask,
    PerAction,
    PerState,
    Policy,
    Scalar,
    StateMask,
    pytree,
)


def _mask(legal: ActionMask, table: PerAction) -> PerAction:
    return jnp.where(legal, table, -jnp.inf)


@pytree
class Chooser:
    """Without a temperature its policies are actions (S,); with one, probabilities (S, A)."""

    legal: ActionMask
    terminal: StateMask
    temperature: Scalar | None

    @classmethod
    def of(cls, model: Model, temperature: Scalar | None) -> "Chooser":
        return cls(model.action_mask, model.terminal, temperature)

    def masked(self, table: PerAction) -> PerAction:
        return _mask(self.legal, table)

    def largest(self, table: PerAction) -> PerState:
        return over_actions("max", _mask, self.legal, table)

    def best(self, table: PerAction) -> PerState:
        """The value of choosing well. A terminal state earns no entropy."""
        largest = self.largest(table)
        if self.temperature is None:
            return largest
        peak = jax.lax.stop_gradient(largest)
        soft = peak + self.temperature * jnp.log(self._weights(table)[1])
        return jnp.where(self.terminal, largest, soft)

    def choose(self, table: PerAction) -> Policy:
        if self.temperature is None:
            # An argmax, in a form that fuses with the search for the largest entry.
            largest, last = self.largest(table), table.shape[1] - 1
            ranks = jnp.broadcast_to(jnp.arange(last, -1, -1, dtype=jnp.int32), table.shape)
            is_best = self.legal & (table >= largest[:, None])
            return last - over_actions(
                "max", lambda best, rank: jnp.where(best, rank, 0), is_best, ranks
            )
        weights, totals = self._weights(table)
        return weights / totals[:, None]

    def log_policy(self, table: PerAction) -> PerAction:
        """The logarithm of the soft policy, which stays finite where the policy underflows."""
        return self.masked(self._logits(table) - jnp.log(self._weights(table)[1])[:, None])

    def improve(self, table: PerAction, policy: Policy, margin: Scalar) -> Policy:
        """`choose`, except that a hard choice changes only for a gain of more than `margin`."""
        if self.temperature is not None:
            return self.choose(table)
        return jnp.where(
            self.best(table) > average(policy, table) + margin, self.choose(table), policy
        )

    def earned(self, table: PerAction, policy: Policy) -> PerState:
        """The value of following `policy` for one step, entropy included."""
        if self.temperature is None:
            return average(policy, table)
        entropy = jnp.where(self.terminal, 0, over_actions("sum", jnp.positive, entr(policy)))
        return average(policy, table) + self.temperature * entropy

    def uniform(self) -> PerAction:
        return even_over(self.legal)

    def _logits(self, table: PerAction) -> PerAction:
        """The largest in each state is 0."""
        assert self.temperature is not None
        peak = jax.lax.stop_gradient(self.largest(table))
        return self.masked((table - peak[:, None]) / self.temperature)

    def _weights(self, table: PerAction) -> tuple[PerAction, PerState]:
        weights = jnp.exp(self._logits(table))
        return weights, over_actions("sum", jnp.positive, weights)
