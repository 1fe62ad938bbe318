"""Loops over single numbers, for a CPU, where XLA compiles them into one native function.

It does so for a loop whose body touches under about 1 KB, in which no two accesses to large arrays
are independent. Otherwise each operation is a task of its own, which is fifty times as slow.
Such code must not be put under `vmap`.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Shaped, UInt32

from jaxmdp._src.support.arrays import item, with_item
from jaxmdp._src.support.types import Flag

type Index = UInt32[Array, ""]

ZERO: Any = np.uint32(0)


class Memory:
    """Arrays that are changed in place. Its loops carry them, so their bodies can just assign."""

    def __init__(self) -> None:
        self._all: list[Cells] = []
        self._zero = ZERO
        """Added to each index, and computed from the access before, so that XLA orders the two."""

    def cells(self, array: Shaped[Array, "N"]) -> "Cells":
        self._all.append(Cells(self, array))
        return self._all[-1]

    def read(self, array: Shaped[Array, "N"], index: Any) -> Array:
        # Without the barrier XLA may put off the read until after a write, and copy the array.
        value = lax.optimization_barrier(item(array, index + self._zero))
        self._zero = (value != 0).astype(jnp.uint32) >> 1
        return value

    def write(self, array: Shaped[Array, "N"], index: Any, value: Any) -> Shaped[Array, "N"]:
        array = lax.optimization_barrier(with_item(array, index + self._zero, value))
        self._zero = ZERO
        self.read(array, ZERO)
        return array

    def repeat(self, goes_on: Callable[..., Flag], step: Callable[..., Any], state: Any) -> Any:
        """`state = step(state)` for as long as it `goes_on`, which must not read any cells."""

        def advance(carry: tuple[Any, list]) -> tuple[Any, list]:
            self._load(carry[1])
            return step(carry[0]), self._saved()

        state, saved = lax.while_loop(lambda c: goes_on(c[0]), advance, (state, self._saved()))
        self._load(saved)
        return state

    def loop(self, start: Any, stop: Any, step: Callable[..., Any], state: Any = None) -> Any:
        """`state = step(i, state)` for i from `start` up to `stop`."""
        first = jnp.asarray(start, jnp.uint32), state
        return self.repeat(lambda at: at[0] < stop, lambda at: (at[0] + 1, step(*at)), first)[1]

    def _saved(self) -> list[Array]:
        return [self._zero, *(cells.array for cells in self._all)]

    def _load(self, saved: list[Array]) -> None:
        self._zero, *arrays = saved
        for cells, array in zip(self._all, arrays, strict=True):
            cells.array = array


class Cells:
    def __init__(self, memory: Memory, array: Shaped[Array, "N"]) -> None:
        self._memory, self.array = memory, array

    def __getitem__(self, index: Any) -> Array:
        return self._memory.read(self.array, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.array = self._memory.write(self.array, index, value)
