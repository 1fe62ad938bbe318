"""Finding a batch's plan, and carrying it out."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.factors import Factors, factoring_chunk
from jaxmdp._src.linear.group import Attempt, Group, Options, Solver
from jaxmdp._src.linear.plan import Plan, Traits, plan
from jaxmdp._src.support.arrays import is_integer
from jaxmdp._src.support.batch import Batch, map_chunks
from jaxmdp._src.support.types import Count


def solve_batch(batch: Batch, options: Options, on_cpu: bool, may_call_host: bool) -> Attempt:
    """Solve a batch of `Task`s. A member that no solver certifies is NaN."""
    system, factors = batch.tree.system, batch.tree.factors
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
            is_direct=options.is_direct,
            is_warm=options.is_warm,
            has_exact_factors=isinstance(factors, Factors) and factors.is_exact,
            chains=batch.count(chain_axes),
            gammas=batch.count(gamma_axes),
            rhs=batch.count(axes["rhs"]),
            shares_kernel=not batch.axes_of(system.kernel),
            rhs_follows_gamma=bool(batch.axes_of(batch.tree.rhs) & gamma_axes),
            on_cpu=on_cpu,
            may_call_host=may_call_host,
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
        return _with_factors(_follow(chosen, group), options)

    # `solver_plans` reads this name, and a profiler shows it.
    with jax.named_scope(f"plan:{','.join(chosen.names)}"):
        return batch.map_groups(solve_group, axes[chosen.grouped_by])


def _follow(chosen: Plan, group: Group) -> Attempt:
    if not chosen.apart:
        return _settled(_in_turn(chosen.together, group, group.no_attempt()))
    chunk = min(_apart_chunk(group), group.count)

    def solve_apart(members: Int[Array, "chunk"], so_far: Attempt) -> Attempt:
        few = replace(group, members=members)
        few = few.sharing_chain() if chunk == 1 and few.chain is None else few
        start = Attempt(so_far.solutions[members], jnp.zeros(len(members), bool))
        return _settled(_in_turn(chosen.apart, few, start))

    if not chosen.together:
        return map_chunks(
            lambda members: solve_apart(members, group.no_attempt()), group.count, chunk
        )

    def attempt_together() -> Attempt:
        return _in_turn(chosen.together, group, group.no_attempt())

    if (known := group.tasks.tree.factors) is None:
        so_far = attempt_together()
    else:
        # Members were factored only because the same attempt failed on them.
        nothing = _with_factors(group.no_attempt(), group.options)
        so_far = lax.cond(known.is_set.all(), lambda: nothing, attempt_together)
    if group.count == 1:
        only = jnp.zeros(1, jnp.int32)
        return lax.cond(so_far.certified[0], lambda: so_far, lambda: solve_apart(only, so_far))
    pending = jnp.argsort(so_far.certified).astype(jnp.int32)
    num_pending = (~so_far.certified).sum(dtype=jnp.int32)

    def solve_chunk(step: Count, so_far: Attempt) -> Attempt:
        positions = step * chunk + jnp.arange(chunk, dtype=jnp.int32)
        members = pending[jnp.minimum(positions, num_pending - 1)]
        solved = solve_apart(members, so_far)
        return jax.tree.map(lambda old, new: old.at[members].set(new), so_far, solved)

    return lax.fori_loop(jnp.int32(0), (num_pending + chunk - 1) // chunk, solve_chunk, so_far)


def _in_turn(solvers: Sequence[Solver], group: Group, start: Attempt) -> Attempt:
    so_far = _with_factors(solvers[0](group, start), group.options)
    for solver in solvers[1:]:

        def improve(old: Attempt, solver: Solver = solver) -> Attempt:
            new = solver(group, old)
            solutions = jnp.where(old.certified[:, None], old.solutions, new.solutions)
            factors = new.factors if type(new.factors) is group.options.keeps else old.factors
            return Attempt(solutions, old.certified | new.certified, factors)

        so_far = lax.cond(so_far.certified.all(), lambda old: old, improve, so_far)
    return so_far


def _with_factors(attempt: Attempt, options: Options) -> Attempt:
    """`attempt`, with the kind of factors that the caller wants: blank ones if it has none."""
    if type(attempt.factors) is options.keeps:
        return attempt
    kind, (count, num_states) = options.keeps, attempt.solutions.shape
    return attempt._replace(factors=kind and kind.blank(num_states, count))


def _settled(attempt: Attempt) -> Attempt:
    solutions = jnp.where(attempt.certified[:, None], attempt.solutions, jnp.nan)
    return attempt._replace(solutions=solutions)


def _apart_chunk(group: Group) -> int:
    size, kernel = group.num_states, group.kernel
    if not group.on_cpu:
        fits_dense = kernel.is_dense or size <= tuning.DENSE_WORKSPACE_STATES
        return group.chunk(size**2 if fits_dense else kernel.size)
    return factoring_chunk(size) if kernel.is_dense or size < tuning.ITERATE_FROM else 1
