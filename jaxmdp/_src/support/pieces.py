"""A long run on small arrays. A CPU takes a batch of them in pieces that fit a core's cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, PyTree

from jaxmdp._src.support.batch import Batch
from jaxmdp._src.support.derivatives import value_and_sparse_jvp, with_derivative
from jaxmdp._src.support.float64 import KeepDtype, bind, routine_p
from jaxmdp._src.support.platform import Platform


def in_pieces[T](function: Callable[..., T], *arguments: PyTree, fewest: int, most: int) -> T:
    """`function(*arguments)`. Under `vmap`, each core takes `fewest` to `most` members at a time.

    `function` must not close over traced arrays.
    """
    program, like = jax.make_jaxpr(function, return_shape=True)(*arguments)
    routine = _Pieces(program, jax.enable_x64.value, fewest, most)
    # A callback takes only plain arrays, and would hide effects such as printing.
    kinds = {getattr(x.dtype, "kind", "") for x in (*program.in_avals, *program.out_avals)}
    run = routine.member if program.effects or kinds - set("biuf") else partial(_run, routine)
    return jax.tree.unflatten(jax.tree.structure(like), run(jax.tree.leaves(arguments)))


@dataclass(frozen=True)
class _Pieces:
    program: Any
    has_x64: bool
    fewest: int
    most: int

    def __call__(self, batch: Batch, platform: Platform) -> list[Array]:
        like, axes = self.program.out_avals, range(len(batch.sizes))
        return platform.shared_out(self.piece, like, batch, axes, self.fewest, self.most)

    def piece(self, batch: Batch, _: Platform) -> list[Array]:
        with jax.enable_x64(self.has_x64):
            return batch.vmap(lambda member: self.member(member.arrays))

    def member(self, leaves: list[Array]) -> list[Array]:
        return jaxpr_as_fun(self.program)(*leaves)


@partial(jax.custom_jvp, nondiff_argnums=[0])
def _run(routine: _Pieces, leaves: list[Array]) -> list[Array]:
    return bind(routine_p, routine, KeepDtype(leaves), routine.program.out_avals)


@partial(_run.defjvp, symbolic_zeros=True)
def _run_jvp(routine: _Pieces, primals: tuple, tangents: tuple) -> tuple[list, list]:
    values, changes = value_and_sparse_jvp(routine.member, primals[0], tangents[0])
    # Under `vmap`, JAX assumes that a rule's results have their batch axes where the function's do.
    arrays = KeepDtype(jax.lax.stop_gradient((values, primals)))
    return with_derivative(bind(routine_p, _batch_first, arrays, values), values), changes


def _batch_first(batch: Batch, platform: Platform) -> list[Array]:
    return batch.vmap(lambda member: member.arrays[0])
