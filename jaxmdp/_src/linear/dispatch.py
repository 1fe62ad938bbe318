"""Finding a batch's plan, and carrying it out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.factors import Factors, factoring_chunk
from jaxmdp._src.linear.group import Attempt, Group, Options, Solver
from jaxmdp._src.linear.plan import BEFORE_FACTORING, Plan, Traits, plan
from jaxmdp._src.linear.solvers.ordered import ordered_gth
from jaxmdp._src.support.arrays import is_integer
from jaxmdp._src.support.batch import Batch, map_chunks
from jaxmdp._src.support.platform import Platform
from jaxmdp._src.support.reductions import all_of, any_of
from jaxmdp._src.support.types import Count, Flag


def solve_batch(batch: Batch, options: Options, platform: Platform) -> Attempt:
    """Solve a batch of `Task`s. A member that no solver certifies is NaN."""
    batch = _with_chain_mixed(batch) if platform.may_defer else batch
    system = batch.tree.system
    if not (platform.may_defer and system.discount.is_traced):
        return _solve_by_plan(batch, options, platform)
    usual = replace(system, discount=system.discount.below_one(), recurrent=None, exits=None)
    usual_batch, size = (
        replace(batch, tree=batch.tree._replace(system=usual)),
        system.kernel.shape[0],
    )
    like = Attempt(jnp.zeros(size), jnp.bool_(False), options.keeps and options.keeps.blank(size))
    return lax.cond(
        any_of(system.discount.is_near_one),
        lambda: platform.deferred(_solve_by_plan, batch.types_of(like), batch, options),
        lambda: _solve_by_plan(usual_batch, options, platform),
    )


def _with_chain_mixed(batch: Batch) -> Batch:
    """Outside all branches, XLA mixes a lone dense chain once, and makes no float64 copy of P."""
    system = batch.tree.system
    if not system.kernel.is_dense or batch.axes_of((system.kernel, system.policy)):
        return batch
    first = batch[0].system
    kernel, policy = jax.tree.map(
        lambda leaf: jnp.expand_dims(leaf, range(len(batch.sizes))),
        first.kernel.collapsed(first.policy),
    )
    system = replace(system, kernel=kernel, policy=policy)
    return replace(batch, tree=batch.tree._replace(system=system))


def _solve_by_plan(batch: Batch, options: Options, platform: Platform) -> Attempt:
    system, factors, on_cpu = batch.tree.system, batch.tree.factors, platform.on_cpu
    every_axis = set(range(len(batch.sizes)))
    chain_axes = batch.axes_of((system.kernel, system.policy, system.recurrent))
    gamma_axes = batch.axes_of(system.discount) - chain_axes
    axes = {"batch": every_axis, "gammas": gamma_axes, "rhs": every_axis - chain_axes - gamma_axes}
    chosen = plan(
        Traits(
            num_states=system.kernel.shape[0],
            num_actions=system.kernel.shape[1],
            is_dense=system.kernel.is_dense,
            is_deterministic=is_integer(system.policy)
            and system.kernel.sole_successors() is not None,
            has_entries=system.kernel.has_entries,
            near_one=system.discount.near_one,
            is_gamma_traced=system.discount.is_traced,
            is_direct=options.is_direct,
            is_warm=options.is_warm,
            has_factors=isinstance(factors, Factors)
            and batch.axes_of(factors) >= chain_axes | gamma_axes,
            has_exact_factors=isinstance(factors, Factors) and factors.is_exact,
            chains=batch.count(chain_axes),
            gammas=batch.count(gamma_axes),
            rhs=batch.count(axes["rhs"]),
            shares_kernel=not batch.axes_of(system.kernel),
            rhs_follows_gamma=bool(batch.axes_of(batch.tree.rhs) & gamma_axes),
            on_cpu=on_cpu,
            may_call_host=platform.may_call_host,
        )
    )

    def solve_group(tasks: Batch) -> Attempt:
        group = Group(tasks, options, on_cpu)
        if chosen.grouped_by == "rhs":
            # One factorisation serves the group, so its members neither bring nor keep their own.
            if tasks.axes_of(tasks.tree.factors):
                tasks = replace(tasks, tree=tasks.tree._replace(factors=None))
            group = Group(tasks, replace(options, keeps=None), on_cpu)
        if chosen.grouped_by != "batch" or (len(tasks) == 1 and chosen.apart):
            group = group.sharing_chain()
        found = (
            _follow_lazily(chosen, group, platform)
            if platform.may_defer
            else _follow(chosen, group)
        )
        solutions = jnp.where(found.certified[:, None], found.solutions, jnp.nan)
        return _with_factors(found._replace(solutions=solutions), options)

    # `solver_plans` reads this name, and a profiler shows it.
    with jax.named_scope(f"plan:{','.join(chosen.names)}"):
        return batch.map_groups(solve_group, axes[chosen.grouped_by])


def _follow(chosen: Plan, group: Group, so_far: Attempt | None = None) -> Attempt:
    for solver in chosen.together:
        so_far = _first(solver, group) if so_far is None else _next(solver, group, so_far)
    if chosen.apart:
        so_far = _one_by_one(chosen.apart, group, so_far)
    assert so_far is not None
    return so_far


def _follow_lazily(chosen: Plan, group: Group, platform: Platform) -> Attempt:
    """Each solver after the first is compiled only when a member first needs it."""
    steps, so_far = chosen.steps(), _with_factors(group.no_attempt(), group.options)
    # This one is slow to compile, and the solves that share factors can then share its program.
    if group.tasks.tree.factors is None or steps[0].together != (ordered_gth,):
        so_far = _follow(steps.pop(0), group)
    for step in steps:
        later = partial(platform.deferred, _go_on, so_far, step, group)
        so_far = _unless(all_of(so_far.certified) | _is_futile(step, group), later, so_far)
    return so_far


def _go_on(step: Plan, group: Group, so_far: Attempt, _: Platform) -> Attempt:
    return _follow(step, group, so_far)


def _is_futile(step: Plan, group: Group) -> Flag | bool:
    """Members bring factors only because these solvers failed on them."""
    known = group.tasks.tree.factors
    is_hopeful = all(solver in BEFORE_FACTORING for solver in step.together + step.apart)
    return is_hopeful and known is not None and all_of(known.is_set)


def _first(solver: Solver, group: Group) -> Attempt:
    def attempt(nothing: Attempt) -> Attempt:
        return _with_factors(solver(group, nothing), group.options)

    nothing = _with_factors(group.no_attempt(), group.options)
    return _unless(_is_futile(Plan((solver,)), group), attempt, nothing)


def _next(solver: Solver, group: Group, so_far: Attempt) -> Attempt:
    def improve(old: Attempt) -> Attempt:
        new = solver(group, old)
        solutions = jnp.where(old.certified[:, None], old.solutions, new.solutions)
        factors = new.factors if type(new.factors) is group.options.keeps else old.factors
        return Attempt(solutions, old.certified | new.certified, factors)

    return _unless(all_of(so_far.certified) | _is_futile(Plan((solver,)), group), improve, so_far)


def _unless(skips: Flag | bool, improve: Callable[[Attempt], Attempt], so_far: Attempt) -> Attempt:
    return improve(so_far) if skips is False else lax.cond(skips, lambda old: old, improve, so_far)


def _one_by_one(solvers: tuple[Solver, ...], group: Group, so_far: Attempt | None) -> Attempt:
    """Solve the members that are left in small chunks, so that none slows the others."""
    chunk = min(_apart_chunk(group), group.count)

    def solve(members: Int[Array, "chunk"], so_far: Attempt) -> Attempt:
        few = replace(group, members=members)
        few = few.sharing_chain() if chunk == 1 and few.chain is None else few
        start = Attempt(so_far.solutions[members], jnp.zeros(len(members), bool))
        return _follow(Plan(solvers[1:]), few, _with_factors(solvers[0](few, start), few.options))

    if so_far is None:
        return map_chunks(lambda members: solve(members, group.no_attempt()), group.count, chunk)
    if group.count == 1:
        return _unless(so_far.certified[0], partial(solve, jnp.zeros(1, jnp.int32)), so_far)
    pending = jnp.argsort(so_far.certified).astype(jnp.int32)
    num_pending = (~so_far.certified).sum(dtype=jnp.int32)

    def solve_chunk(step: Count, so_far: Attempt) -> Attempt:
        positions = step * chunk + jnp.arange(chunk, dtype=jnp.int32)
        members = pending[jnp.minimum(positions, num_pending - 1)]
        solved = solve(members, so_far)
        return jax.tree.map(lambda old, new: old.at[members].set(new), so_far, solved)

    return lax.fori_loop(jnp.int32(0), (num_pending + chunk - 1) // chunk, solve_chunk, so_far)


def _with_factors(attempt: Attempt, options: Options) -> Attempt:
    """`attempt`, with the kind of factors that the caller wants: blank ones if it has none."""
    if type(attempt.factors) is options.keeps:
        return attempt
    kind, (count, num_states) = options.keeps, attempt.solutions.shape
    return attempt._replace(factors=kind and kind.blank(num_states, count))


def _apart_chunk(group: Group) -> int:
    size, kernel = group.num_states, group.kernel
    if not group.on_cpu:
        fits_dense = kernel.is_dense or size <= tuning.DENSE_WORKSPACE_STATES
        return group.chunk(size**2 if fits_dense else kernel.size)
    return factoring_chunk(size) if kernel.is_dense or size < tuning.ITERATE_FROM else 1
