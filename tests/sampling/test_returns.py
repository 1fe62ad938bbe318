import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmdp as jm
from tests.oracle import assert_close


def test_every_return(either_float):
    assert_close(jm.returns([0, 0, 10, 10, 0], 0.9), [15.39, 17.1, 19, 10, 0], either_float)
    assert_close(jm.returns([1, 1, 1], 0.5), [1.75, 1.5, 1])
    assert_close(jm.returns([1, 2, 3], 0), [1, 2, 3])
    assert_close(jm.returns([1, 2, 3], 1), [6, 5, 3])
    assert jm.discounted_return([], 0.9) == 0
    assert jm.returns([], 0.9, next_values=[]).shape == (0,)


def test_float32_neither_underflows_nor_stalls(float32):
    assert jm.returns(np.ones(200), 0.5)[-1] == 1
    assert_close(jm.discounted_return(np.ones(300_000), 0.9999), 10000, 1e-6)


def test_derivatives_at_gamma_zero(either_float):
    def first(gamma):
        return jm.discounted_return([1, 2, 3], gamma)

    assert (jax.grad(first)(0.0), jax.hessian(first)(0.0)) == (2, 6)


def test_truncation_bootstraps_and_termination_does_not():
    cut = {"truncated": [True, False], "next_values": [4, 0]}
    assert_close(jm.returns([1, 100], 0.5, **cut), [3, 100])
    assert_close(jm.returns([1, 100], 0.5, terminated=[1, 0], **cut), [1, 100])
    assert_close(jm.returns([1, 2], 0.5, terminated=[0, 1], next_values=[4, np.nan]), [2, 2])


def test_lambda_returns_mix_the_n_step_returns():
    rewards, next_values = np.random.default_rng(0).normal(size=(2, 6, 3))
    gamma, lam = 0.9, 0.7
    powers = gamma ** np.arange(7)
    n_step = [powers[:n] @ rewards[:n] + powers[n] * next_values[n - 1] for n in range(1, 7)]
    weights = np.append((1 - lam) * lam ** np.arange(5), lam**5)
    assert_close(jm.returns(rewards, gamma, next_values=next_values, lam=lam)[0], weights @ n_step)


def test_flags_may_be_shared_by_a_batch():
    assert_close(jm.returns(np.ones((2, 3)), 1, terminated=[True, False]), np.ones((2, 3)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gamma": 1.1}, "between 0 and 1"),
        ({"gamma": np.nan}, "between 0 and 1"),
        ({"rewards": [1, np.nan]}, r"rewards\[1\] is nan"),
        ({"rewards": 1}, "sequence"),
        ({"truncated": [True, False]}, "next_values"),
        ({"lam": 0.5}, "next_values"),
        ({"lam": 2, "next_values": [0, 0]}, "lam"),
        ({"terminated": [0.5, 0]}, "a boolean"),
        ({"terminated": [True]}, "shape"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        jm.returns(**{"rewards": [1, 2], "gamma": 0.5, **arguments})


def test_a_bad_traced_gamma_spoils_its_own_member(either_float):
    swept = jax.vmap(jm.returns, (None, 0))(jnp.ones(2), jnp.array([0.5, 1.5]))
    np.testing.assert_array_equal(swept, [[1.5, 1], [np.nan, np.nan]])


def test_truncation_horizon_is_the_least():
    assert [jm.truncation_horizon(gamma, 10, 1e-3) for gamma in (0, 0.5, 0.9)] == [1, 15, 110]
    assert jm.truncation_horizon(0.5, 0, 1e-3) == 1
    assert [jm.truncation_horizon(0.5, 1, 2.0**-n) for n in range(60)] == list(range(1, 61))
    traced = jax.vmap(jm.truncation_horizon, (0, None, None))(jnp.array([0.5, 0.9, 1]), 10, 1e-3)
    assert traced.tolist() == [15, 110, -1]
    with pytest.raises(ValueError, match="gamma = 1"):
        jm.truncation_horizon(1, 10, 1e-3)


def test_padding_does_not_cross_an_end(either_float):
    rewards, ends = [1, 2, np.nan, np.nan], [False, True, False, False]
    np.testing.assert_array_equal(jm.returns(rewards, 0.5, terminated=ends), [2, *rewards[1:]])

    def first(gamma, lam):
        options = {"truncated": ends, "next_values": [4, 8, np.nan, np.inf], "lam": lam}
        return jm.returns(rewards, gamma, **options)[0]

    # 1 + γ (4 (1 − λ) + λ (2 + 8γ))
    value, slopes = jax.value_and_grad(first, (0, 1))(0.5, 0.25)
    np.testing.assert_allclose([value, *slopes], [3.25, 5.5, 1], rtol=either_float)


def test_minus_infinity_is_refused_with_a_mend():
    with pytest.raises(ValueError, match=r"rewards\[1\] is -inf.*large penalty"):
        jm.returns([0, -np.inf], 0.5)
    with pytest.raises(ValueError, match=r"-inf at state 0.*large penalty"):
        jm.values(jm.MRP([[1.0]], [0]), 0.5, horizon=1, final_values=[-np.inf])
