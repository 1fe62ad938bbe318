"""Rare branches are compiled when they are first taken, wherever that can be done."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmdp._src.support.float64 import rarely


def program(traces):
    def inner(x):
        traces.append("inner")
        return x + 1

    def outer(x):
        traces.append("outer")
        return 2 * rarely(x > 5, inner, x, otherwise=x)

    return jax.jit(jax.vmap(lambda x: rarely(x > 0, outer, x, otherwise=x)))


def test_a_rare_branch_is_traced_once_when_it_is_first_taken(float32):
    run = program(traces := [])
    for x, result, traced in [(-1, -1, []), (1, 2, ["outer"]), (7, 16, ["outer", "inner"])]:
        np.testing.assert_array_equal(run(jnp.full(3, float(x))), [result] * 3)
        assert traces == traced
    run(jnp.full(3, 9.0))
    assert len(traces) == 2


def test_a_program_that_is_to_be_stored_calls_nothing_back(tmp_path):
    x = jnp.full(3, 7.0)
    assert "callback" in program([]).lower(x).as_text()
    np.testing.assert_array_equal(jax.export.export(program([]))(x).call(x), [16] * 3)
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    try:
        assert "callback" not in program([]).lower(x).as_text()
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
