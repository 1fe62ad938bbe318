"""Users' functions that read state which changes between calls, as it does in a notebook."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmdp as jm
from tests.oracle import assert_close


class Shop:
    def __init__(self):
        self.price, self.demand = 1.0, np.array([1.0, 2.0])

    def step(self, _, state, action, outcome):
        return state, 1.0, self.price * jnp.asarray(self.demand)[state]

    def takings(self, *_):
        return self.price


@pytest.mark.parametrize("tabulate", [True, False])
def test_a_model_keeps_the_function_as_it_was_when_built(tabulate):
    shop, models = Shop(), []
    for shop.price, shop.demand[1] in [(1.0, 2), (5.0, 2), (5.0, 3)]:
        models.append(jm.MDP.from_function(shop.step, 2, 1, 1, tabulate=tabulate))
    assert_close([model.rewards[:, 0] for model in models], [[1, 2], [5, 10], [5, 15]])
    path = jm.rollout(jax.random.key(0), models[0], [0, 0], horizon=1, start=1)
    assert path.rewards[0] == 2


def test_a_step_may_close_over_a_tracer_and_a_key():
    key = jax.random.key(0)

    def value(price):
        def step(_, state, action, outcome):
            return state, 1.0, price * jax.random.uniform(key)

        mdp = jm.MDP.from_function(step, 1, 1, 1, tabulate=False)
        return jm.expected_return(mdp, 0.5, [0])

    assert jax.grad(value)(3.0) == pytest.approx(2 * jax.random.uniform(key))


def test_sweeps_and_objectives_follow_a_change():
    shop, mdp = Shop(), jm.MDP([[[1.0]]], [1])
    for shop.price in (1.0, 5.0):
        assert jm.sweep(mdp, [0.5], of=shop.takings)[0] == shop.price
        assert jm.optimize_policy(mdp, 0.5, steps=0, objective=shop.takings).value == shop.price
