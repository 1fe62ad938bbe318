"""Which solvers a batch of systems gets, from what is known of it before it runs."""

from dataclasses import dataclass
from typing import Literal

from jax.tree_util import register_static

from jaxmdp._src.linear import tuning
from jaxmdp._src.linear.group import Solver
from jaxmdp._src.linear.solvers.arnoldi import arnoldi, hessenberg
from jaxmdp._src.linear.solvers.bicgstab import bicgstab, brief_bicgstab
from jaxmdp._src.linear.solvers.doubling import doubling
from jaxmdp._src.linear.solvers.gth import gth
from jaxmdp._src.linear.solvers.kept import kept_inverse, kept_lu
from jaxmdp._src.linear.solvers.lu import blocked_gth, dense_lu
from jaxmdp._src.linear.solvers.ordered import ordered_gth
from jaxmdp._src.linear.solvers.richardson import affordable_backups, richardson, shared_richardson
from jaxmdp._src.linear.solvers.series import power_series
from jaxmdp._src.linear.solvers.sparse_lu import sparse_lu_or_bicgstab

BEFORE_FACTORING = richardson, shared_richardson, arnoldi, hessenberg, power_series, ordered_gth
"""The solvers that are skipped where an earlier solve has left factors."""


@dataclass(frozen=True)
class Traits:
    num_states: int
    num_actions: int = 1
    is_dense: bool = True
    is_deterministic: bool = False
    """Whether each chain has one successor for each state."""
    has_entries: bool = False
    """Whether the kernel can list its transitions."""
    near_one: bool = False
    is_gamma_traced: bool = False
    is_direct: bool = False
    """Whether the caller asked for a dense LU."""
    is_warm: bool = False
    has_factors: bool = False
    """Whether an earlier solve may have left dense factors for each chain and γ."""
    has_exact_factors: bool = False
    chains: int = 1
    gammas: int = 1
    """For each chain."""
    rhs: int = 1
    """The right-hand sides for each chain and γ."""
    shares_kernel: bool = True
    rhs_follows_gamma: bool = False
    on_cpu: bool = True
    may_call_host: bool = True

    @property
    def count(self) -> int:
        return self.chains * self.gammas * self.rhs

    @property
    def fits_dense(self) -> bool:
        return self.is_dense or self.num_states <= tuning.DENSE_WORKSPACE_STATES

    @property
    def suits_order(self) -> bool:
        """The loose solves of a search are not worth a search of the graph each."""
        return self.has_entries and self.on_cpu and (self.near_one or not self.is_warm)

    @property
    def suits_sparse_lu(self) -> bool:
        return self.has_entries and self.may_call_host and self.num_states >= tuning.SPARSE_LU_FROM


@register_static
@dataclass(frozen=True)
class Plan:
    """Each solver runs only if those before it have left a member uncertified."""

    together: tuple[Solver, ...] = ()
    """Solvers that attempt a whole group, sharing what its members share."""
    apart: tuple[Solver, ...] = ()
    """Solvers for the members that are left, a few at a time, so that none slows the others."""
    grouped_by: Literal["batch", "gammas", "rhs"] = "batch"
    """A group is the whole batch, or the members that differ only in γ or only in their rhs."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(solver.__name__ for solver in self.together + self.apart)

    def steps(self) -> list["Plan"]:
        """A plan for each solver."""
        return [Plan((one,)) for one in self.together] + [Plan((), (one,)) for one in self.apart]


def plan(traits: Traits) -> Plan:
    size, may_reuse = traits.num_states, traits.has_factors and not traits.near_one
    tiny = Plan((kept_inverse,) * may_reuse + (gth,))
    if traits.is_direct:
        return Plan(apart=_direct(traits))
    if size <= tuning.TINY:
        return tiny
    if traits.is_deterministic:
        return Plan((doubling,))
    if traits.rhs > max(1, min(traits.gammas, tuning.SOLVES_PER_PRODUCT)):
        return _for_many_rhs(traits)
    if traits.has_exact_factors:
        return Plan(apart=(blocked_gth,))
    if traits.gammas >= _shortest_sweep(traits):
        return Plan(_for_many_gammas(traits), _alone(traits), "gammas")
    if size <= tuning.TINY_IN_A_BATCH and traits.count >= tuning.LONG_BATCH:
        return tiny
    if _shares_products(traits):
        return Plan((shared_richardson,), _alone(traits))
    if size < (tuning.ITERATE_WARM_FROM if traits.is_warm else tuning.ITERATE_FROM):
        return Plan((kept_lu,) * may_reuse, _direct(traits))
    if not traits.suits_order:
        return Plan((richardson,), _alone(traits))
    # Backups prove nothing near γ = 1, unless the caller allows them a slack.
    can_back_up = traits.is_warm or not traits.near_one or traits.is_gamma_traced
    return Plan((richardson,) * can_back_up + (ordered_gth,), _alone(traits))


def _direct(traits: Traits) -> tuple[Solver, ...]:
    if traits.has_exact_factors:
        return (blocked_gth,)
    return (dense_lu, blocked_gth) if traits.near_one else (dense_lu,)


def _alone(traits: Traits) -> tuple[Solver, ...]:
    """The solvers for one system that backups cannot solve."""
    if not traits.fits_dense:
        return (sparse_lu_or_bicgstab if traits.suits_sparse_lu else bicgstab,)
    if traits.is_dense or traits.num_states < tuning.ITERATE_FROM or not traits.on_cpu:
        return _direct(traits)
    return (sparse_lu_or_bicgstab if traits.suits_sparse_lu else brief_bicgstab, *_direct(traits))


def _for_many_rhs(traits: Traits) -> Plan:
    """As the columns of a Jacobian are: one factorisation serves them all."""
    if not traits.fits_dense:
        return Plan((richardson,), _alone(traits), "rhs")
    backups = affordable_backups(traits.num_states, traits.is_dense, traits.rhs)
    quick = (richardson,) if backups >= tuning.FEWEST_BACKUPS else ()
    return Plan(quick + _direct(traits), (), "rhs")


def _for_many_gammas(traits: Traits) -> tuple[Solver, ...]:
    """A Krylov basis is accurate in norm. The series is for the tiny entries of a low γ."""
    if not traits.fits_dense:
        return (power_series,)
    is_long = traits.gammas >= tuning.FULL_BASIS_GAMMAS and traits.on_cpu
    is_large = traits.num_states >= tuning.SERIES_FROM
    needs_full_basis = is_long and (is_large or traits.rhs_follows_gamma)
    has_series = is_large and not traits.rhs_follows_gamma
    return (arnoldi,) + (hessenberg,) * needs_full_basis + (power_series,) * has_series


def _shortest_sweep(traits: Traits) -> int:
    """The fewest gammas for which shared work beats separate solves."""
    if traits.is_warm and traits.rhs_follows_gamma:
        # These right-hand sides are residuals of a search, which share no Krylov space.
        return tuning.FULL_BASIS_GAMMAS
    return max(4, min(tuning.FULL_BASIS_GAMMAS, tuning.SHARED_BASIS_STATES // traits.num_states))


def _shares_products(traits: Traits) -> bool:
    most_actions = tuning.SHARED_PRODUCT_ACTIONS[traits.num_states > tuning.ITERATE_FROM]
    fewest = max(2 * tuning.SOLVES_PER_PRODUCT, tuning.SHARED_PRODUCT_STATES // traits.num_states)
    is_shared = traits.is_dense and traits.shares_kernel
    return is_shared and traits.count >= fewest and traits.num_actions <= most_actions
