"""Kernels that hold their transitions one by one, so that every operation is one pass over them."""

from abc import abstractmethod
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from jaxmdp._src.kernels.kernel import Kernel, Reduction, Term
from jaxmdp._src.support.types import PerAction, PerState


class Enumerated(Kernel):
    """A kernel defined by `fold` and `spread`. Its differences suffer no cancellation."""

    @abstractmethod
    def fold(
        self, term: Term, there: Shaped[Array, "S"], here: Shaped[Array, "S #A"], how: Reduction
    ) -> Shaped[Array, "S A"]: ...

    @abstractmethod
    def spread(self, term: Term, here: PerAction, onto: PerState) -> PerState: ...

    def expect(self, values: PerState) -> PerAction:
        return self.fold(lambda p, there, _: p * there, values, values[:, None], "sum")

    def push(self, mass: PerAction) -> PerState:
        return self.spread(jnp.multiply, mass, jnp.zeros(len(mass), mass.dtype))

    def expect_change(self, term: Callable[[Array], Array], values: PerState) -> PerAction:
        """Σ_s' P(s' | s, a) term(values[s'] − values[s])."""
        return self.fold(
            lambda p, there, here: p * term(there - here), values, values[:, None], "sum"
        )

    def drift(self, values: PerState) -> PerAction:
        return self.expect_change(jnp.positive, values)

    def variation(self, values: PerState) -> PerAction:
        return self.expect_change(jnp.abs, values)

    def net_inflow(self, weights: PerAction, mass: PerState) -> PerState:
        # Each flow is split into a whole number of units, which add up exactly, and a remainder.
        whole, flows = whole_units(mass), weights * mass[:, None]

        def net(part: Callable[[Array], Array]) -> PerState:
            inflow = self.spread(lambda p, here: part(p * here), flows, jnp.zeros_like(mass))
            outflow = self.fold(lambda p, _, here: part(p * here), mass, flows, "sum")
            return inflow - outflow.sum(axis=1)

        return net(whole) + net(lambda flow: flow - whole(flow))

    def best_other_successor(self, scores: Int[Array, "S"]) -> Int[Array, "S A"]:
        return self.fold(
            lambda p, there, here: jnp.where((p > 0) & (there != here), there, 0),
            scores,
            scores[:, None],
            "max",
        )


def whole_units(mass: PerState) -> Callable[[Array], Array]:
    """Rounding to a unit so coarse that any sum of rounded shares of `mass` is exact."""
    exponent = jnp.frexp(jnp.abs(mass).sum())[1] - (jnp.finfo(mass.dtype).nmant - 2)
    unit = jnp.ldexp(jnp.ones((), mass.dtype), jnp.maximum(exponent, -1000))
    return lambda flow: unit * jnp.rint(flow / unit)
