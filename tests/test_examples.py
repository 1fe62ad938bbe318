"""The named models, against their descriptions. Their printed figures are in test_published."""

import itertools

import jax
import numpy as np
import pytest
import scipy.stats

from jaxmdp import examples
from tests.oracle import assert_close, dense


@pytest.mark.parametrize("sparse", [True, False])
def test_gridworld(sparse):
    grid = examples.gridworld("S . G\n. # X", slip=0.2, step_reward=-0.5, sparse=sparse)
    assert grid.state_labels == ((0, 0), (0, 1), (0, 2), (1, 0), (1, 2))
    assert grid.action_labels == ("up", "right", "down", "left")
    assert grid.initial.tolist() == [1, 0, 0, 0, 0]
    assert grid.terminal.tolist() == [False, False, True, False, True]
    # From (0, 1), up is off the grid and down is a wall.
    bump = [0.1, 0.8, 0.1, 0, 0]
    assert_close(dense(grid)[1], [bump, [0, 0.2, 0.8, 0, 0], bump, [0.8, 0.2, 0, 0, 0]])
    assert_close(grid.rewards[1], [-0.4, 0.3, -0.4, -0.5])
    assert_close(dense(grid)[3, 3], [0.1, 0, 0, 0.9, 0])


def test_gridworld_with_its_own_characters():
    grid = examples.gridworld([".c!"], rewards={"c": 2, "!": -7}, terminal="!")
    assert grid.rewards.tolist() == [[0, 2, 0, 0], [2, -7, 2, 0], [0, 0, 0, 0]]
    assert grid.initial.tolist() == [0.5, 0.5, 0]


def test_forest():
    forest = examples.forest(4, wait_reward=7, cut_reward=5, fire=0.25)
    assert forest.rewards.tolist() == [[0, 0], [0, 1], [0, 1], [7, 5]]
    assert_close(dense(forest)[:, 0], 0.25 * np.eye(4)[0] + 0.75 * np.eye(4)[[1, 2, 3, 3]])
    assert_close(dense(forest)[:, 1], np.eye(4)[[0] * 4])


def test_garnet_is_one_model_for_each_seed_in_either_storage():
    garnet, sparse = examples.garnet(30, 3, 4), examples.garnet(30, 3, 4, sparse=True)
    assert ((dense(garnet) > 0).sum(axis=-1) == 4).all()
    assert_close(dense(sparse), dense(garnet))
    assert_close(sparse.rewards, garnet.rewards)
    assert not np.allclose(dense(examples.garnet(30, 3, 4, seed=1)), dense(garnet))


def test_garnet_draws_successors_evenly():
    hits = (dense(examples.garnet(6, 500, 3)) > 0).mean(axis=(0, 1))
    assert np.abs(hits - 0.5).max() < 4 * np.sqrt(0.25 / 3000)


def test_exploration_chain():
    chain = examples.exploration_chain(4, 3)
    assert dense(chain).argmax(axis=-1).tolist() == [[1, 0, 0], [2, 0, 0], [3, 1, 1], [3, 2, 2]]
    assert (np.argwhere(chain.rewards).tolist(), chain.initial[0]) == ([[3, 0]], 1)


def test_bus_engine():
    bus = examples.bus_engine(8, 500, increments=[0.25, 0.75], num_states=3)
    assert_close(dense(bus)[:, 0], [[0.25, 0.75, 0], [0, 0.25, 0.75], [0, 0, 1]])
    assert_close(dense(bus)[:, 1], [[0.25, 0.75, 0]] * 3)
    assert_close(bus.rewards, [[0, -8], [-0.5, -8], [-1, -8]])


def test_bus_engine_is_differentiable_in_its_costs():
    slopes = jax.grad(lambda costs: examples.bus_engine(*costs, num_states=3).rewards.sum())
    assert_close(slopes((8.0, 500.0)), [-3, -0.003])


def inventory_by_units(life, lead, issuing, base, max_demand):
    """Transitions, and expected units ordered, short, expired and held, selling one at a time."""
    states = list(itertools.product(range(base), repeat=life + lead - 1))
    chances = np.diff([0, *scipy.stats.gamma(4).cdf(np.arange(max_demand) + 0.5), 1])
    transitions, amounts = (
        np.zeros((len(states), base, len(states))),
        np.zeros((len(states), base, 4)),
    )
    for (s, state), order, demand in itertools.product(
        enumerate(states), range(base), range(max_demand + 1)
    ):
        ages = [age for age, count in enumerate(state[lead - 1 :]) for _ in range(count)]
        left = (ages if issuing == "lifo" else ages[::-1])[demand:]
        *held, expired = (left.count(age) for age in range(life))
        transitions[s, order, states.index((order, *state[: lead - 1], *held))] += chances[demand]
        short = max(demand - len(ages), 0)
        amounts[s, order] += chances[demand] * np.array([order, short, expired, sum(held)])
    return transitions, amounts


@pytest.mark.parametrize(
    ("life", "lead", "issuing"), [(3, 1, "lifo"), (2, 2, "fifo"), (1, 3, "lifo")]
)
def test_inventory(life, lead, issuing):
    transitions, amounts = inventory_by_units(life, lead, issuing, base=3, max_demand=6)
    model = examples.inventory(life, lead, issuing=issuing, max_order=2, max_demand=6)
    assert_close(dense(model), transitions)
    assert_close(model.rewards, -amounts @ [3, 5, 7, 1])


def test_inventory_without_a_table_is_differentiable_in_its_costs():
    def total(costs):
        return examples.inventory(
            costs=costs, max_order=2, max_demand=6, tabulate=False
        ).rewards.sum()

    amounts = inventory_by_units(2, 1, "lifo", base=3, max_demand=6)[1]
    assert_close(jax.jit(jax.grad(total))(np.ones(4)), -amounts.sum(axis=(0, 1)))


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: examples.gridworld(["..", "."]), "Row 1 of the layout has 1 cells"),
        (lambda: examples.gridworld(["S?"]), r"'\?'. List it in rewards or terminal"),
        (lambda: examples.gridworld(["##"]), "no open cell"),
        (lambda: examples.gridworld(["SG"], slip=1.5), "slip must be between"),
        (lambda: examples.garnet(3, 2, 4), "only 3 states"),
        (lambda: examples.garnet(10**6, 4, 5), "sparse=True"),
        (lambda: examples.forest(fire=1.5), "negative"),
        (lambda: examples.bus_engine(increments=[0.5, 0.4]), "sum to 0.9"),
        (lambda: examples.inventory(issuing="LIFO"), "'lifo', 'fifo'"),
    ],
)
def test_bad_parameters_are_refused(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        make()
