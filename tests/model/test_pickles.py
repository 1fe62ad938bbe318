"""Stored models and results open whole.

release-0.1.0.pickle was written in float32 by that version, from the models described below.
"""

import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.sparse

import jaxmdp as jm

FILE = Path(__file__).with_name("release-0.1.0.pickle")


@pytest.fixture
def stored(float32):
    return pickle.loads(FILE.read_bytes())


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_models_of_the_first_release_equal_those_built_now(stored):
    dense = jm.MDP(
        [[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]],
        [[5, 10], [-1, -np.inf]],
        initial=0,
        state_labels=["rich", "poor"],
        action_labels=["work", "rest"],
        time_limit=7,
    )
    moves, rewards = np.eye(80, k=1), np.ones((80, 80))
    moves[0], moves[-1, -1], rewards[-1] = 1 / 80, 1, 0
    ragged = jm.MRP(scipy.sparse.csr_array(moves), rewards, terminal=[79])
    assert_same(stored["dense"], dense)
    assert_same(stored["ragged"], ragged)
    assert_same(stored["transitions"], ragged.transitions)
    assert jm.values(stored["dense"], 0.5, [1, 0]).tolist() == [9, -2]


def test_results_of_the_first_release_are_public_types_with_their_fields_in_place(stored):
    results = {type(result): result for result in stored["results"]}
    assert len(results) == 9
    assert all(getattr(jm, kind.__name__) is kind for kind in results)
    assert results[jm.Solution].values.tolist() == results[jm.Evaluation].values.tolist() == [9, -2]
    assert results[jm.AverageSolution].gain.tolist() == [-1, -1]
    assert results[jm.Rollout].rewards.tolist() == [10, -1]
    assert results[jm.ConstrainedSolution].expected_return == 9
    assert results[jm.Optimization].history.shape == (2,)


def test_new_pickles_name_no_private_module(stored):
    data = pickle.dumps(stored)
    texts = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("jaxmdp")} == {"jaxmdp.pickles"}
    assert_same(pickle.loads(data), stored)


def test_a_program_need_not_import_the_package_first():
    program = f"import pickle; print(pickle.load(open({str(FILE)!r}, 'rb'))['dense'].time_limit)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "7\n"
