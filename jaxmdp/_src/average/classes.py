"""The recurrent classes of a chain, each with one chosen state: its anchor."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxmdp._src.kernels import Chain, Kernel
from jaxmdp._src.kernels.graph import best_reachable, recurrent_classes
from jaxmdp._src.support.arrays import take
from jaxmdp._src.support.batch import any_in_batch
from jaxmdp._src.support.types import Flag, PerState, Policy, StateMask, pytree


@pytree
class Classes:
    """The closed communicating classes. Every other state is transient."""

    recurrent: StateMask
    anchors: StateMask
    labels: Int[Array, "S"]
    """A number for each state's class. A transient state has that of a class that it can reach."""

    @classmethod
    def of(cls, kernel: Kernel, policy: Policy) -> "Classes":
        chain, (recurrent, roots) = kernel.weighted(policy), recurrent_classes(kernel, policy)
        labels = lax.cond(
            any_in_batch(roots.sum() > 1),
            lambda: best_reachable(chain, jnp.argsort(roots).astype(jnp.int32)),
            lambda: jnp.zeros(len(roots), jnp.int32),
        )
        return cls(recurrent, roots, labels)

    @property
    def are_several(self) -> Flag:
        """Whether the chain, or any other in its batch, has more than one class."""
        return any_in_batch(self.anchors.sum() > 1)

    def anchored_at_highest(self, scores: PerState) -> "Classes":
        def is_highest(scores: Array) -> StateMask:
            return scores == take(
                jax.ops.segment_max(scores, self.labels, len(scores)), self.labels
            )

        best = is_highest(jnp.where(self.recurrent, jnp.nan_to_num(scores), -jnp.inf))
        return replace(self, anchors=is_highest(jnp.where(best, jnp.arange(len(best)), -1)))

    def total(self, amounts: PerState) -> PerState:
        """For each state, the sum of `amounts` over the states with its label."""
        return take(jax.ops.segment_sum(amounts, self.labels, len(amounts)), self.labels)

    def lowest_reachable(self, chain: Chain, scores: PerState) -> Int[Array, "S"]:
        """For each state, the anchor with the lowest score of those that it can reach."""
        order = jnp.argsort(jnp.where(self.anchors, -lax.stop_gradient(scores), -jnp.inf))
        return best_reachable(lax.stop_gradient(chain), order.astype(jnp.int32))
