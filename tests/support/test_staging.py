"""Long calls: their limits, and the loops that run in stages."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmdp as jm
from jaxmdp._src.support import staging


@pytest.mark.parametrize(
    "call",
    [
        lambda mdp: jm.values(mdp, 0.5, [0], horizon=10**9),
        lambda mdp: jm.solve(mdp, 0.5, horizon=10**9),
        lambda mdp: jm.evaluate(mdp, 0.5, [0], history=10**10),
    ],
    ids=["values", "solve", "history"],
)
def test_too_many_steps_are_refused(call):
    with pytest.raises(ValueError, match="over the limit of 100,000,000"):
        call(jm.MDP([[[1.0]]], [1]))


def test_stages_cover_every_step_once_and_stop_when_it_is_over():
    def advance(seen, done, count):
        assert count <= 7
        return [*seen, *range(done, done + count)]

    assert staging.in_stages(advance, [], description="", total=50, most=7) == [*range(50)]
    options = {"first": 4, "most": 4, "is_over": lambda seen: len(seen) > 9}
    assert staging.in_stages(advance, [], description="", **options) == [*range(12)]


@pytest.mark.parametrize("reverse", [False, True])
def test_an_eager_scan_gives_the_running_totals(reverse):
    terms, order = jnp.arange(100.0), slice(None, None, -1 if reverse else 1)
    total, totals = staging.scan(
        lambda total, term: (total + term,) * 2,
        0.0,
        terms,
        length=100,
        reverse=reverse,
        description="",
    )
    assert total == 4950
    np.testing.assert_array_equal(totals[order], np.cumsum(terms[order]))
