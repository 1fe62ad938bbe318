"""Models from operations research and econometrics."""

from collections.abc import Callable
from functools import cache

import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array

from jaxmdp._src.model import MDP, Sparse
from jaxmdp._src.support.arrays import as_floats
from jaxmdp._src.support.checks import check_choice, check_count
from jaxmdp._src.support.types import Input

_RUST_INCREMENTS = 1682 / 4292, 2555 / 4292, 55 / 4292


def bus_engine(
    replacement_cost: Input = 10.075,
    maintenance_cost: Input = 2.293,
    *,
    increments: Input = _RUST_INCREMENTS,
    num_states: int = 90,
) -> MDP:
    """Rust's (1987) bus engine, with his estimates for group 4. Solve it at temperature 1.

    The state is a mileage bin, which rises by j with probability `increments[j]`. Keeping the
    engine costs 0.001 · `maintenance_cost` a bin. Replacing it resets the mileage.

    Args:
        replacement_cost: the price of a new engine.
        maintenance_cost: the slope of the running cost, in thousandths for each bin.
        increments: the chances of advancing 0, 1, 2, ... bins.
        num_states: the number of mileage bins.

    Returns:
        A sparse model that is differentiable in the first three arguments.

    Example:
        >>> bus_engine().action_labels
        ('keep', 'replace')
    """
    mileage = np.arange(check_count(num_states, "num_states", 1))
    chances = as_floats(increments, "increments")
    after_action = np.stack([mileage, np.zeros_like(mileage)], axis=1)
    next_states = np.minimum(after_action[..., None] + np.arange(len(chances)), num_states - 1)
    keeping = -0.001 * as_floats(maintenance_cost, "maintenance_cost") * mileage
    replacing = -as_floats(replacement_cost, "replacement_cost")
    rewards = keeping[:, None] * np.array([1.0, 0.0]) + replacing * np.array([0.0, 1.0])
    transitions = Sparse(next_states, chances * np.ones(next_states.shape))
    return MDP(transitions, rewards, initial=0, action_labels=["keep", "replace"])


def inventory(
    life: int = 2,
    lead: int = 1,
    *,
    issuing: str = "lifo",
    costs: Input = (3.0, 5.0, 7.0, 1.0),
    max_order: int = 10,
    max_demand: int = 100,
    tabulate: bool | None = None,
) -> MDP:
    """The perishable inventory of De Moor, Gijsbrechts and Boute (2022), as a function model.

    A state is `lead` − 1 orders in transit, newest first, then `life` counts of stock, freshest
    first, read as the digits of a number in base `max_order` + 1. The action is the order. Demand
    is Gamma(4, 1) rounded to a whole number; what is not met is lost, and the oldest stock expires.

    Args:
        life: how many periods a unit keeps.
        lead: how many periods an order takes.
        issuing: "lifo" sells the freshest stock first, and "fifo" the oldest.
        costs: for each unit ordered, short, expired and held. The model is differentiable in them.
        max_order: the largest order.
        max_demand: demand above this counts as this.
        tabulate: as in `MDP.from_function`.

    Returns:
        A model with (`max_order` + 1) ^ (`life` + `lead` − 1) states, which starts empty.

    Example:
        >>> inventory(max_order=2, max_demand=5).num_states
        9
    """
    check_choice(issuing, "issuing", ("lifo", "fifo"))
    life, lead = check_count(life, "life", 1), check_count(lead, "lead", 1)
    base = check_count(max_order, "max_order", 1) + 1
    below = scipy.special.gammainc(4, np.arange(check_count(max_demand, "max_demand")) + 0.5)
    params = {"demand": np.diff(below, prepend=0, append=1), "costs": as_floats(costs, "costs")}
    step = _inventory_step(life, lead, base, issuing)
    sizes = base ** (life + lead - 1), base, max_demand + 1
    return MDP.from_function(step, *sizes, params=params, tabulate=tabulate, initial=0)


@cache
def _inventory_step(life: int, lead: int, base: int, issuing: str) -> Callable:
    """Cached, so that models of one shape share their compiled code."""

    def step(params: dict[str, Array], state: Array, order: Array, demand: Array) -> tuple:
        digits = [state // base**place % base for place in reversed(range(life + lead - 1))]
        in_transit, stock = digits[: lead - 1], digits[lead - 1 :]
        unmet = demand
        for age in range(life) if issuing == "lifo" else reversed(range(life)):
            sold = jnp.minimum(stock[age], unmet)
            stock[age], unmet = stock[age] - sold, unmet - sold
        *kept, expired = stock
        next_state = order
        for digit in (*in_transit, *kept):
            next_state = base * next_state + digit
        amounts = order, unmet, expired, sum(kept, jnp.zeros_like(order))
        cost = sum(params["costs"][i] * amount.astype(float) for i, amount in enumerate(amounts))
        return next_state, params["demand"][demand], -cost

    return step
