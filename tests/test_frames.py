"""Every cell of a frame is found by its labels, and compared with the array by its indices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmdp as jm
from jaxmdp._src.support.summary import result

STATES, ACTIONS, GAMMAS = ["young", "007", "old"], ["wait", "cut"], [0.1, 0.5, 0.9]


@pytest.fixture
def forest():
    return jm.examples.forest().replace(state_labels=STATES)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=float).reshape(shape)


def test_one_number_for_each_state(forest):
    frame = jm.to_frame(forest, jnp.array([1.0, 2.0, 3.0]))
    assert frame.to_dict() == {"values": {"young": 1, "007": 2, "old": 3}}
    assert frame.index.name == "state"
    frame.loc["old", "values"] = 0  # The frame owns its data, where JAX's is read-only.


def test_a_table_has_a_column_for_each_action(forest):
    frame = jm.to_frame(forest, counting(3, 2))
    assert (list(frame.index), list(frame)) == (STATES, ACTIONS)
    assert frame.loc["007", "cut"] == 3


def test_integers_are_shown_as_actions_and_a_failure_as_missing(forest):
    actions = jm.to_frame(forest, [1, 0, -1])["actions"]
    assert actions[:2].tolist() == ["cut", "wait"]
    assert actions.isna().tolist() == [False, False, True]
    assert jm.to_frame(forest, {"visits": [1, 0, 9]})["visits"].tolist() == [1, 0, 9]


def test_tuple_labels_stay_whole_and_models_without_labels_use_numbers():
    grid = jm.examples.gridworld(["S.G"])
    assert jm.to_frame(grid, counting(3)).index.tolist() == [(0, 0), (0, 1), (0, 2)]
    assert jm.to_frame(grid, counting(2, 3)).index[4] == (1, (0, 1))
    plain = jm.to_frame(jm.examples.hands_on_mdp(), counting(5, 2))
    assert (list(plain.index), list(plain)) == ([0, 1, 2, 3, 4], [0, 1])


def test_a_solution(forest):
    solution = jm.solve(forest, 0.1)
    frame = jm.to_frame(forest, solution)
    assert frame["actions"].to_dict() == {"young": "wait", "007": "cut", "old": "wait"}
    assert frame["values"].tolist() == solution.values.tolist()
    assert frame["action_values[cut]"].tolist() == solution.action_values[:, 1].tolist()
    assert frame["converged"].tolist() == [True] * 3


def test_a_horizon_as_long_as_the_other_axes_is_still_time():
    square = jm.examples.forest(2)
    solution = jm.solve(square, 0.9, horizon=2)
    frame = jm.to_frame(square, solution)
    assert frame.index.names == ["time", "state"]
    assert frame["values"].unstack().to_numpy().tolist() == solution.values.tolist()
    assert list(jm.to_frame(square, solution.values, axes=[])) == ACTIONS
    assert jm.to_frame(square, solution.values, axes=["time"]).equals(frame[["values"]])


def test_a_history_is_not_taken_for_states(forest):
    evaluation = jm.Evaluation(counting(3), 0.5, False, 3, history=counting(3))
    frame = jm.to_frame(forest, evaluation)
    assert frame.loc["old"].to_dict() == {
        "values": 2,
        "error_bound": 0.5,
        "converged": False,
        "steps": 3,
    }


def test_a_swept_estimate_repeats_each_scalar_for_its_own_gamma(forest):
    estimate = jm.Estimate(counting(3, 3), -counting(3, 3), counting(3), np.array([4, 5, 6]))
    assert jm.to_frame(forest, estimate, gammas=GAMMAS).loc[0.5, "old"].tolist() == [5, -5, 1, 5]


def test_a_discount_path_is_looked_up_by_gamma(forest):
    actions = np.array([[0, 1, 0], [0, 0, 0]])
    frame = jm.to_frame(forest, jm.DiscountPath(np.array([0.25]), np.eye(2)[actions], actions))
    assert frame.index.names == ["gamma", "state"]
    assert [frame.loc[gamma].loc["007", "actions"] for gamma in (0.0, 0.2, 0.9)] == [
        "cut",
        "cut",
        "wait",
    ]


def test_float32_gammas_are_looked_up_as_written(forest):
    frame = jm.to_frame(forest, counting(3, 3), gammas=np.float32(GAMMAS), axes=["gamma"])
    assert frame.loc[(0.9, "young"), "values"] == 6


def test_rollouts(forest):
    path = jm.Rollout(np.array([2, 0, 1]), np.array([1, 0, 0]), counting(3))
    frame = jm.to_frame(forest, path)
    assert frame.index.name == "time"
    assert frame.to_numpy().tolist() == [
        ["old", "cut", 0],
        ["young", "wait", 1],
        ["007", "wait", 2],
    ]
    batch = jax.tree.map(lambda part: np.stack([part, part[::-1]]), path)
    assert jm.to_frame(forest, batch, axes=["episode", "time"]).loc[(1, 0), "states"] == "007"
    assert list(jm.to_frame(jm.examples.mars_rover(), path)) == ["states", "rewards"]


def test_a_result_documents_its_fields_and_loses_none_by_mistake(forest):
    @result(gain="S")
    class Study(NamedTuple):
        """A study.

        Attributes:
            gain: the reward
                per step.
            share: its axes were not declared.
        """

        gain: np.ndarray
        share: np.ndarray

    assert Study.gain.__doc__ == "the reward per step."
    assert repr(Study(counting(2), 1)) == "Study\n  gain: [0, 1]\n  share: 1"
    with pytest.raises(ValueError, match="another field has"):
        jm.to_frame(forest, Study(counting(3), counting(3, 2)))


def test_any_named_tuple(forest):
    class Study(NamedTuple):
        gain: np.ndarray
        share: np.ndarray
        losses: np.ndarray
        note: str

    frame = jm.to_frame(forest, Study(counting(3), counting(3, 2), counting(7), "text"))
    assert frame.loc["old"].to_dict() == {"gain": 2, "share[wait]": 4, "share[cut]": 5}


@pytest.mark.parametrize(
    ("shape", "names", "row", "column", "index"),
    [
        ((3,), ["gamma"], 0.9, "values", 2),
        ((3, 3), ["policy", "gamma"], (1, 0.9), "values", (1, 2)),
        ((4, 3), ["policy", "gamma"], (3, 0.5), "values", (3, 1)),
        ((3, 3), ["gamma", "state"], (0.5, "old"), "values", (1, 2)),
        ((3, 3, 2), ["gamma", "state"], (0.9, "young"), "cut", (2, 0, 1)),
        ((3, 3, 3), ["policy", "gamma", "state"], (2, 0.1, "007"), "values", (2, 0, 1)),
        ((4, 3, 3, 2), ["policy", "gamma", "state"], (3, 0.5, "old"), "wait", (3, 1, 2, 0)),
    ],
)
def test_sweeps(forest, shape, names, row, column, index):
    axes = None
    if shape in [(3, 3), (3, 3, 3)]:
        axes = [name for name in names if name != "state"]
        with pytest.raises(ValueError, match=r"more than one way.*axes=\['policy', 'gamma'\]"):
            jm.to_frame(forest, counting(*shape), gammas=GAMMAS)
    frame = jm.to_frame(forest, counting(*shape), gammas=GAMMAS, axes=axes)
    assert frame.index.names == names
    assert frame.loc[row, column] == counting(*shape)[index]


def test_coinciding_sizes_are_refused_unless_something_settles_them():
    square, chain = jm.examples.forest(2), jm.MRP(np.eye(3), np.ones(3))
    with pytest.raises(ValueError, match=r"axes=\[\] for \(state, action\)"):
        jm.to_frame(square, counting(2, 2))
    assert jm.to_frame(square, {"v": counting(2), "q": counting(2, 2)}).loc[1, "q[wait]"] == 2
    assert jm.to_frame(chain, counting(3, 3), gammas=GAMMAS).index.names == ["gamma", "state"]


def test_an_axis_that_nothing_identifies_is_not_given_a_meaning(forest):
    assert jm.to_frame(forest, counting(5, 3)).index.names == ["axis_0", "state"]


@pytest.mark.parametrize(
    ("result", "options", "complaint"),
    [
        (counting(4), {}, r"shape \(4,\).*3 states"),
        (counting(2, 3).T[:, :1], {}, r"shape \(3, 1\)"),
        (jm.Estimate(counting(4), counting(4), 0.0, 1), {}, "Pass the model that gave it"),
        (counting(4, 3), {"gammas": [0.1, 0.2]}, "2 gammas"),
        (jm.Estimate(counting(3), counting(3), 0.0, 1), {"gammas": GAMMAS}, "3 gammas"),
        (jm.Estimate(counting(3), counting(3), 0.0, 1), {"axes": ["time"]}, "axes must name"),
        ({"now": counting(3), "later": counting(3, 3)}, {}, "Make a frame of each"),
        ([0, 1, 2], {}, "read as actions"),
    ],
)
def test_a_result_that_does_not_fit_is_refused(forest, result, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        jm.to_frame(forest, result, **options)


def test_a_softmax_is_refused_with_what_to_pass():
    with pytest.raises(TypeError, match=r"softmax_policy.*result\.logits"):
        jm.to_frame(jm.examples.forest(), jm.Softmax(np.zeros((3, 2))))
