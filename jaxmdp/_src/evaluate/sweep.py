"""A grid of policies and gammas, computed in tiles of bounded size."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int, PyTree

from jaxmdp._src.evaluate.values import values
from jaxmdp._src.linear import Discount
from jaxmdp._src.model import Model
from jaxmdp._src.model.alignment import aligned
from jaxmdp._src.model.gamma import taking_discount
from jaxmdp._src.model.policy import Softmax
from jaxmdp._src.model.process import check_model
from jaxmdp._src.support.arrays import as_array, as_floats, is_integer, is_traced, to_host
from jaxmdp._src.support.batch import even_parts
from jaxmdp._src.support.checks import check_fits, looks_poisoned, require
from jaxmdp._src.support.devices import split_rows
from jaxmdp._src.support.entry import entry_point
from jaxmdp._src.support.probabilities import keep_positive
from jaxmdp._src.support.staging import in_stages, is_eager
from jaxmdp._src.support.types import Input, pytree, static

_TILE_ENTRIES = 2**25
"""Bounds the workspace: the most values that one tile computes."""
_TILE_WORK = 2**31
"""Keeps a tile to about a second, so that an eager sweep can show progress and be interrupted."""
_PASSES_PER_SEARCH = 512
"""A sweep of an MDP without policies searches for one at each γ, and those share little."""


def sweep(
    model: Model,
    gammas: Input,
    policies: Input = None,
    *,
    of: Callable[..., PyTree] = values,
    mesh: Mesh | None = None,
) -> PyTree:
    """`of(model, gamma, policy)` for every policy and γ, in tiles of bounded size.

    The gammas of each policy share their work. A long eager sweep shows progress between tiles,
    where it can be interrupted.

    Args:
        model: an MRP or an MDP, or a `stack` of M of them.
        gammas: (G,) discount factors. As a list or a float64 NumPy array they keep all their digits
            in float32 too, which they would not under `jax.vmap`.
        policies: (N, S, A) probabilities or a `Softmax` of that shape, (N, S) actions, one policy,
            or None.
        of: any function of `(model, gamma, policy)`, or without policies of `(model, gamma)`.
        mesh: devices to split the grid over.

    Returns:
        What `of` returns, with the leading axes (N, G) on every array. For one policy or none, the
        only new axis is G. A stack adds the axis M before these.

    Raises:
        ValueError: a γ is outside [0, 1], or the result would take over 16 GiB. Otherwise the error
            of the first member that fails, with its place in the grid.

    Example:
        >>> import jaxmdp as jm
        >>> jm.sweep(jm.MRP([[1.0]], [1]), [0, 0.5, 0.75]).tolist()
        [[1.0], [2.0], [4.0]]
    """
    first = _member_of(to_host(model), 0) if _is_stack(model) else model
    check_model(first)
    gammas = as_floats(gammas, "gammas")
    if gammas.ndim != 1:
        raise ValueError(f"gammas must be a list of numbers, not of shape {gammas.shape}.")
    require(
        (gammas >= 0) & (gammas <= 1),
        lambda i: f"gammas[{i}] is {gammas[i]}, but gamma must be between 0 and 1.",
        gammas,
    )
    has_policy_axis = False
    if policies is not None:
        policies = _read_policies(policies, model)
        has_policy_axis = _is_batch(policies, model)
        policies = policies if has_policy_axis else _member_of(policies, None)
    if not callable(of):
        raise TypeError(f"of must be a function, such as jaxmdp.values, not {type(of).__name__}.")
    arguments = (Discount.of(gammas),) if policies is None else (Discount.of(gammas), policies)
    examples = jax.tree.map(
        lambda stack: jax.ShapeDtypeStruct(stack.shape[1:], jnp.result_type(stack)), arguments
    )
    member = taking_discount(of, first, *examples)
    grid = _Sweep(model, arguments[0], policies, member, mesh, has_policy_axis, first.kernel.size)

    results, failed = _compute(grid)
    if not is_traced(grid, results) and np.asarray(failed).any():
        _explain(grid, of, *np.argwhere(np.asarray(failed))[0])
    if _is_stack(model):
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 1 + has_policy_axis, 0), results)
    return results


def _is_stack(model: Model) -> bool:
    return isinstance(model, Model) and model.parts.rewards.ndim > 2


def _member_of(stacked: PyTree, index: int | None) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], stacked)


def _count(policies: Any) -> int:
    return 1 if policies is None else len(jax.tree.leaves(policies)[0])


def _read_policies(policies: Input, model: Model) -> Any:
    if isinstance(policies, Softmax):
        logits = aligned(policies.logits, "logits", model.labels, "SA", ".SA")
        return Softmax(as_floats(logits, "logits"))
    if isinstance(policies, jax.Array):
        return policies
    array = as_array(policies, "policies")
    two_axes = ".S" if _is_batch(array, model) else "SA"
    ordered = aligned(policies, "policies", model.labels, "S", two_axes, ".SA")
    array = array if ordered is policies else as_array(ordered, "policies")
    return array if is_traced(array) else keep_positive(array)


def _is_batch(policies: Any, model: Model) -> bool:
    if isinstance(policies, Softmax):
        return policies.logits.ndim > 2
    are_actions = is_integer(policies) and policies.shape[1:] == (model.num_states,)
    return are_actions or policies.ndim > 2


@pytree
class _Sweep:
    model: Model
    discounts: Discount
    policies: Any
    of: Callable[..., PyTree]
    mesh: Mesh | None = static()
    has_policy_axis: bool = static()
    model_work: int = static()
    """The `size` of one model's kernel."""

    @property
    def shape(self) -> tuple[int, int]:
        return _count(self.policies), len(self.discounts.given)

    @property
    def tile_shape(self) -> tuple[int, int]:
        """A tile holds every model of a stack."""
        shape, devices = self.model.parts.rewards.shape, 1 if self.mesh is None else self.mesh.size
        work = self.model_work * math.prod(shape[:-2])
        most = _TILE_ENTRIES // math.prod(shape[:-1])
        if self.policies is None and self.model.has_actions:
            most = min(most, devices * _TILE_WORK // (_PASSES_PER_SEARCH * work))
        gammas = even_parts(self.shape[1], most)[1]
        members = min(_TILE_ENTRIES // math.prod(shape), _TILE_WORK // work)
        return even_parts(self.shape[0], devices * max(1, members // max(gammas, 1)))[1], gammas


def _call(of: Callable[..., PyTree], model: Model, gamma: Any, policy: Any) -> PyTree:
    return of(model, gamma) if policy is None else of(model, gamma, policy)


def _member(
    of: Callable[..., PyTree], model: Model, discount: Discount, policy: Any
) -> tuple[PyTree, Array]:
    if _is_stack(model):
        return jax.vmap(_member, (None, 0, None, None))(of, model, discount, policy)
    result = _call(of, model, discount, policy)
    return result, jnp.array([looks_poisoned(leaf) for leaf in jax.tree.leaves(result)]).any()


def _compute(grid: _Sweep) -> tuple[PyTree, Array]:
    """The results, and the members that seem to have failed."""
    shapes = _whole.eval_shape(grid)
    for leaf in jax.tree.leaves(shapes):
        check_fits(
            "A sweep",
            leaf.shape,
            leaf.dtype.itemsize,
            "Sweep a summary, such as of=jaxmdp.expected_return.",
        )
    if grid.tile_shape == grid.shape:
        return _whole(grid)
    starts = (
        range(0, count, size) for count, size in zip(grid.shape, grid.tile_shape, strict=True)
    )
    corners = np.array(list(itertools.product(*starts)), np.int32)
    filled = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    if not is_eager(grid):
        return _fill_all(grid, filled, corners)
    grid = jax.tree.map(jnp.asarray, grid)
    return in_stages(
        lambda filled, done, _: _fill(grid, filled, corners[done]),
        filled,
        description="sweep",
        total=len(corners),
        unit="tile",
        most=1,
    )


def _tile(grid: _Sweep, discounts: Discount, policies: Any) -> tuple[PyTree, Array]:
    along_gammas, over_policies = jax.vmap(_member, (None, None, 0, None)), (None, None, None, 0)

    def by_policy(policies: Any, shared: tuple[Any, Model, Discount]) -> PyTree:
        return jax.vmap(along_gammas, over_policies)(*shared, policies)

    def by_gamma(discounts: Discount, shared: tuple[Any, Model, Any]) -> PyTree:
        of, model, policies = shared
        if grid.has_policy_axis:
            return jax.vmap(along_gammas, over_policies, out_axes=1)(of, model, discounts, policies)
        return along_gammas(of, model, discounts, _member_of(policies, 0))

    if grid.has_policy_axis and (grid.mesh is None or _count(policies) >= grid.mesh.size):
        return split_rows(by_policy, policies, (grid.of, grid.model, discounts), grid.mesh)
    results = split_rows(by_gamma, discounts, (grid.of, grid.model, policies), grid.mesh)
    return (
        jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), results) if grid.has_policy_axis else results
    )


@entry_point
def _whole(grid: _Sweep) -> tuple[PyTree, Array]:
    return _tile(grid, grid.discounts, grid.policies)


@entry_point(donate_argnames="filled")
def _fill(grid: _Sweep, filled: PyTree, corner: Int[Any, "2"]) -> PyTree:
    """Compute one tile. Slices are clamped, so the last one overlaps instead of being short."""

    def part(tree: PyTree, axis: int) -> PyTree:
        return jax.tree.map(
            lambda leaf: lax.dynamic_slice_in_dim(leaf, corner[axis], grid.tile_shape[axis]), tree
        )

    def write(whole: Array, tile: Array) -> Array:
        start = list(corner if grid.has_policy_axis else corner[1:])
        return lax.dynamic_update_slice(
            whole, tile, start + [jnp.int32(0)] * (tile.ndim - len(start))
        )

    return jax.tree.map(write, filled, _tile(grid, part(grid.discounts, 1), part(grid.policies, 0)))


@entry_point
def _fill_all(grid: _Sweep, filled: PyTree, corners: Int[Any, "N 2"]) -> PyTree:
    return lax.scan(lambda filled, corner: (_fill(grid, filled, corner), None), filled, corners)[0]


def _explain(grid: _Sweep, of: Callable[..., PyTree], *index: int) -> None:
    """Run one member alone, so that it raises its own error."""
    model, place = grid.model, ""
    if _is_stack(model):
        index, member = index[:-1], index[-1]
        model, place = _member_of(model, member), f"models[{member}], "
    gamma = float(grid.discounts.given[index[-1]])
    policy = _member_of(grid.policies, index[0] if grid.has_policy_axis else 0)
    try:
        _call(of, model, gamma, policy)
    except ValueError as error:
        place += (
            f"policies[{index[0]}] and " * grid.has_policy_axis + f"gammas[{index[-1]}] = {gamma}"
        )
        raise type(error)(f"At {place}: {error}") from None
