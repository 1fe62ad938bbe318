import jax
import numpy as np

from jaxmdp._src.support.reductions import max_and_argmax, max_of, min_of


def test_one_pass_finds_the_first_largest_entry_of_any_sign_and_size():
    random = np.random.default_rng(0)
    table = random.integers(-9, 3, (200, 33)) * 10.0 ** random.integers(-300, 300, (200, 1))
    table[::2] = -abs(table[::2])
    table[table == 0] = -np.inf
    largest, first = jax.jit(max_and_argmax)(table)
    np.testing.assert_array_equal(first, table.argmax(axis=1))
    np.testing.assert_allclose(largest, table.max(axis=1), 1e-13)


def test_a_nan_anywhere_spoils_an_extreme(optimized):
    for place in 0, 500, 999:
        array = np.where(np.arange(1000) == place, np.nan, 1)
        assert np.isnan(jax.jit(max_of)(array)) and np.isnan(jax.jit(min_of)(array))
