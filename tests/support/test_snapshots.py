"""Users' functions that read state which changes between calls, as it does in a notebook."""

import pickle
from contextlib import contextmanager
from functools import wraps

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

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


def test_an_array_edited_in_place_is_read_again(float32):
    prices, mdp = np.ones(2), jm.MDP([[[1.0]]], [1])

    def step(_, state, action, outcome):
        return state, 1.0, jax.nn.relu(jnp.asarray(prices)[state])

    def takings(*_):
        return jax.nn.relu(jnp.asarray(prices)[1])

    for prices[1] in (2.0, 3.0):
        assert jm.MDP.from_function(step, 2, 1, 1, tabulate=False).rewards[1, 0] == prices[1]
        assert jm.sweep(mdp, [0.5], of=takings)[0] == prices[1]
        assert jm.optimize_policy(mdp, 0.5, steps=0, objective=takings).value == prices[1]


def test_a_new_jitted_helper_and_a_function_that_looks_like_ours():
    def step(_, state, action, outcome):
        return state, 1.0, helper(state)

    @wraps(jm.values)
    def scaled(model, gamma):
        return price * jm.values(model, gamma)

    for price in (2.0, 3.0):
        helper = jax.jit(lambda state, table=jnp.full(2, price): table[state])  # noqa: B008
        assert jm.MDP.from_function(step, 2, 1, 1).rewards[1, 0] == price
        assert jm.sweep(jm.MRP([[1.0]], [1]), [0.5], of=scaled)[0, 0] == 2 * price


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_custom_derivative_rule_follows_a_change(kind, float32):
    slopes = np.ones(1)
    custom = (jax.custom_jvp if kind == "jvp" else jax.custom_vjp)(lambda x: x)
    if kind == "jvp":
        custom.defjvp(lambda x, dx: (custom(*x), (slopes * dx[0])[0]))
    else:
        custom.defvjp(lambda x: (custom(x), None), lambda _, dy: ((slopes * dy)[0],))

    def total(gammas):
        return jm.sweep(jm.MRP([[1.0]], [1]), gammas, of=lambda _, gamma: custom(gamma)).sum()

    for slopes[0] in (2.0, 3.0):
        assert jax.grad(total)(jnp.array([0.5]))[0] == slopes[0]


def test_a_callback_is_the_latest_one():
    for price in (2.0, 3.0):

        def takings(_, gamma, price=price):
            return jax.pure_callback(lambda x: x * price, gamma, gamma, vmap_method="expand_dims")

        assert jm.sweep(jm.MRP([[1.0]], [1]), [0.5], of=takings)[0] == price / 2


@contextmanager
def compiling_nothing(caplog):
    with jax.log_compiles():
        yield
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("optimizer", [lambda: optax.adam(0.1), optax.lbfgs], ids=["adam", "lbfgs"])
def test_new_but_equal_functions_compile_nothing(caplog, optimizer):
    def run(prices):
        def step(_, state, action, outcome):
            return state, 1.0, jnp.logaddexp(jnp.asarray(prices)[action], 0)

        def objective(*arguments):
            return (prices * jm.objectives.policy_entropy(*arguments)).sum()

        mdp = jm.MDP.from_function(step, 1, 2, 1)
        jm.sweep(mdp, [0.5], [0], of=lambda *arguments: prices * jm.values(*arguments))
        functions = {"policy": lambda x: x * prices[None], "record": lambda policy: policy[0]}
        options = {"optimizer": optimizer(), "objective": objective, "params": np.ones((1, 2))}
        jm.optimize_policy(mdp, 0.5, steps=2, **functions, **options)

    run(np.array([1.0, 2.0]))
    with compiling_nothing(caplog):
        run(np.array([3.0, 4.0]))


def test_a_model_with_a_local_step_can_be_pickled():
    prices, order = np.array([-1.0, 2.0]), np.array([1, 0])

    def step(_, state, action, outcome):
        return jnp.asarray(order)[state], 1.0, jax.nn.relu(jnp.asarray(prices)[state])

    model = jm.MDP.from_function(step, 2, 1, 1, tabulate=False)
    prices[:] = 0
    copy = pickle.loads(pickle.dumps(model))
    assert_close(jm.values(copy, 0.5, [0, 0]), [4 / 3, 8 / 3])


def test_functions_may_read_arrays_on_a_mesh():
    mesh, mdp = jax.make_mesh((3,), ("x",)), jm.MDP([[[1.0]] * 2], [[0, 1]])

    def gain(rate, scale):
        def objective(*arguments):
            return scale * jax.nn.relu(jm.objectives.expected_return(*arguments))

        options = {"objective": objective, "optimizer": optax.sgd(rate), "natural": True}
        return jm.optimize_policy(mdp, 0.5, steps=1, **options).value

    rates = np.array([0.1, 0.2, 0.3])
    chosen = 1 / (1 + np.exp(-2 * rates))
    each = jax.shard_map(
        lambda rate, scale: gain(rate[0], scale)[None], in_specs=(P("x"), P()), out_specs=P("x")
    )
    with jax.set_mesh(mesh):
        scale = jnp.ones(())
        assert_close(gain(0.1, scale), 2 * chosen[0])
        total = jax.jit(jax.grad(lambda *both: each(*both).sum(), 1))
        slope = total(jax.device_put(rates, P("x")), scale)
        swept = jm.sweep(mdp, [0.5], [1], of=lambda *given: scale * jm.values(*given), mesh=mesh)
    assert_close(slope, (2 * chosen * (1 + 2 * rates * (1 - chosen))).sum())
    assert_close(swept, [[2]])


def test_a_schedule_follows_a_change():
    shop, mdp = Shop(), jm.MDP([[[1.0]] * 2], [[0, 1]])
    optimizer = optax.sgd(lambda _: shop.price)
    for shop.price in (1.0, 2.0):
        run = jm.optimize_policy(mdp, 0.5, steps=1, optimizer=optimizer, natural=True)
        assert_close(run.params, [[-shop.price, shop.price]])
