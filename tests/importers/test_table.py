"""Tables as lists, NumPy and pandas hold them, against models written out by hand."""

import io

import jax
import numpy as np
import pandas as pd
import pytest

import jaxmdp as jm
from tests import oracle

MACHINE = """state,action,next_state,probability,reward
good,run,good,0.5,4
good,run,worn,0.25,2
good,run,good,0.25,0
worn,run,worn,0.5,2
worn,run,scrap,0.5,-6
worn,mend,good,1,-3
"""


def read(text=MACHINE, **options):
    return pd.read_csv(io.StringIO(text), **options)


def build(frame, **options):
    return jm.from_table(*(frame[name] for name in frame), **options)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.to_dict("list"),
        lambda frame: {name: frame[name].to_numpy() for name in frame},
        lambda frame: {name: np.array(frame[name].tolist(), str) for name in frame},
        lambda frame: frame.sample(frac=1, random_state=0),
        lambda frame: frame.set_axis(list("aabbcc")),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype(object),
        lambda frame: frame.astype("category"),
    ],
)
def test_every_form_of_column_gives_the_same_model(convert):
    mdp = build(convert(read()), terminal="scrap")
    assert (mdp.state_labels, mdp.action_labels) == (("good", "scrap", "worn"), ("mend", "run"))
    assert {type(label) for label in mdp.state_labels} == {str}
    assert mdp.action_mask.tolist() == [[False, True], [True, True], [True, True]]
    assert mdp.rewards.tolist() == [[0, 2.5], [0, 0], [-3, -2]]
    assert oracle.dense(mdp)[[0, 2, 2], [1, 0, 1]].tolist() == [
        [0.75, 0, 0.25],
        [1, 0, 0],
        [0, 0.5, 0.5],
    ]
    assert (mdp.terminal.tolist(), mdp.initial.tolist()) == ([False, True, False], [0.5, 0, 0.5])


@pytest.mark.parametrize("dtype", ["int8", "float64", "Int64", "Float32", "category"])
def test_integer_labels_keep_their_numbers(dtype):
    transitions, rewards, _ = oracle.random_mdp(0, num_states=12)
    state, action, next_state = np.random.default_rng(0).permutation(np.argwhere(transitions)).T
    columns = (pd.Series(column).astype(dtype) for column in (state, action, next_state))
    mdp = jm.from_table(*columns, transitions[state, action, next_state], rewards[state, action])
    assert repr(mdp.state_labels) == repr(tuple(range(12)))
    oracle.assert_close(oracle.dense(mdp), transitions)
    oracle.assert_close(mdp.rewards, rewards)


def test_initial_and_terminal_are_labels_and_not_positions():
    columns = [2, 1], ["go", "go"], [1.0, 10.0], [1, 1], [3, 4]
    mdp = jm.from_table(*columns, initial=2, terminal=np.array([10, 10]), time_limit=5)
    assert (mdp.state_labels, mdp.time_limit) == ((1, 2, 10), 5)
    assert (mdp.initial.tolist(), mdp.terminal.tolist()) == ([0, 1, 0], [False, False, True])
    for initial in ({2: 0.75, 1: 0.25}, pd.Series([0.75, 0.25], index=[2, 1])):
        assert jm.from_table(*columns, initial=initial, terminal=10).initial.tolist() == [
            0.25,
            0.75,
            0,
        ]


@pytest.mark.parametrize(("first", "last"), [((0, 0), (0, 1)), (0, "end"), (False, True)])
def test_labels_of_other_kinds(first, last):
    mdp = jm.from_table([first], [first], [last], [1], [1], initial=first, terminal=last)
    assert repr(mdp.state_labels) == repr((first, last))
    assert (mdp.initial.tolist(), mdp.terminal.tolist()) == ([1, 0], [False, True])


@pytest.mark.parametrize("form", [dict, pd.Series])
def test_terminal_flags_are_read_by_label(form):
    mdp = build(read(), terminal=form({"worn": False, "good": False, "scrap": True}))
    assert mdp.terminal.tolist() == [False, True, False]


def test_a_set_of_labels_is_never_a_mask():
    assert jm.from_table([0], [0], [1], [1], [0], terminal={0, 1}).terminal.all()


def test_ordered_categories_set_the_order_and_unused_ones_are_dropped():
    frame = read(
        dtype={"state": pd.CategoricalDtype(["worn", "new", "good", "scrap"], ordered=True)}
    )
    assert build(frame, terminal="scrap").state_labels == ("worn", "good", "scrap")


def test_rollouts_pay_the_reward_of_the_row_taken():
    # The rows of a terminal state are never played, even if they pay nothing only on average.
    frame = read(MACHINE + "scrap,run,good,0.5,1\nscrap,run,worn,0.5,-1\n")
    mdp, keys = (
        build(frame, initial="good", terminal="scrap"),
        jax.random.split(jax.random.key(0), 40),
    )
    paths = jax.vmap(lambda key: jm.rollout(key, mdp, [1, 1, 1], horizon=10))(keys)
    states, rewards = np.array(mdp.state_labels)[paths.states], np.asarray(paths.rewards)
    taken = set(zip(states[:, :-1].flat, states[:, 1:].flat, rewards[:, :-1].flat, strict=True))
    listed = frame[:5][["state", "next_state", "reward"]].itertuples(index=False, name=None)
    assert taken == {*listed, ("scrap", "scrap", 0)}


def test_one_long_row_does_not_widen_the_others():
    states = np.arange(1, 3000)
    chances = np.r_[np.full(len(states), 1 / len(states)), np.ones(len(states))]
    starts, ends = np.r_[0 * states, states], np.r_[states, 0 * states]
    mdp = jm.from_table(starts, 0 * starts, ends, chances, ends)
    assert mdp.transitions.probabilities.shape == (3000, 1, 1)
    oracle.assert_close(mdp.rewards[0], [1500])


@pytest.mark.parametrize("backend", [{}, {"dtype_backend": "numpy_nullable"}, {"na_filter": False}])
@pytest.mark.parametrize("name", MACHINE.split()[0].split(","))
def test_a_missing_cell_is_refused_by_its_row(name, backend):
    frame = read(dtype=str)
    frame.loc[3, name] = None
    with pytest.raises(ValueError, match=rf"Row 3 \(.*'worn'.*\) has no {name}\. Fill"):
        build(read(frame.to_csv(index=False), **backend)[::-1], terminal="scrap")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("good,run,worn,0.25,2\n", "", "state 'good', action 'run' sum to 0.75, not 1. Add"),
        ("good,1,-3", "good,1,-3\nworn,mend,good,1,-3", "'worn', action 'mend' sum to 2.*repeated"),
        ("good,1,-3", "good,0,-3", "'worn', action 'mend' sum to 0"),
        ("good,1,-3", "good,2,-3\nworn,mend,worn,-1,0", "Row 6.*'mend'.*negative probability"),
        ("mend,good", "mend,Good", "state 'Good', but has no rows from it"),
        ("mend,good", "mend, good", "'good' and ' good' differ only in whitespace"),
        ("worn,mend", "worn,run\N{NO-BREAK SPACE}", "action labels 'run' and .* whitespace"),
        ("mend,good", "mend,é,0,0\nworn,mend,e\N{COMBINING ACUTE ACCENT}", "accent is encoded"),
        ("1,-3", '1,"-3,5"', "Row 5.*'-3,5'.*reward that is not a number"),
        ("1,-3", "1,inf", "finite.*state 'worn', action 'mend'"),
        ("1,-3", "1,-3\nscrap,run,scrap,1,7", "state 'scrap'.*terminal"),
    ],
)
def test_a_faulty_file_is_refused_by_label(old, new, complaint):
    with pytest.raises(ValueError, match=complaint):
        build(read(MACHINE.replace(old, new)), terminal="scrap")


@pytest.mark.parametrize("text", ["1", "1.0", " 01"])
def test_a_number_and_its_text_are_not_taken_for_two_states(text):
    with pytest.raises(ValueError, match=f"1 and '{text}' differ only in type"):
        jm.from_table([0, 1], [0, 0], [text, "end"], [1, 1], [0, 0], terminal=[text, "end"])


@pytest.mark.parametrize(
    ("changes", "error", "complaint"),
    [
        ({"terminal": None}, ValueError, "state 1, but has no rows.*list it in terminal"),
        ({"terminal": "1"}, ValueError, "terminal names '1', which is not one of.*: 0, 1. Give"),
        ({"terminal": np.array([False, True])}, ValueError, "looks like a mask"),
        ({"terminal": [0, 1]}, ValueError, "looks like a mask.*a set"),
        ({"terminal": pd.Series([0.0, 1.0, 1.0])}, ValueError, "looks like a mask"),
        ({"terminal": {0: 0, 1: 1}}, ValueError, "maps 0 to 0.*True or False"),
        ({"terminal": {1: True, 2: False}}, ValueError, "terminal names 2"),
        ({"initial": [1, 0]}, ValueError, "dict from labels to probabilities"),
        ({"initial": {0: 0.5}}, ValueError, "initial sums to 0.5"),
        ({"reward": [1]}, ValueError, "equally long.*'reward': 1"),
        ({"state": "state"}, TypeError, "state must be one column"),
        ({"state": pd.DataFrame({0: [0, 0], 1: [0, 0]})}, TypeError, r"DataFrame\(2, 2\)"),
        ({"state": [[0], [0]]}, TypeError, "state and next_state must hold labels"),
        ({"reward": pd.Series([1, 2])[::-1]}, ValueError, "same index in different orders"),
    ],
)
def test_faulty_arguments_are_refused(changes, error, complaint):
    given = {"state": pd.Series([0, 0]), "action": [0, 1], "next_state": [1, 1], "terminal": 1}
    with pytest.raises(error, match=complaint):
        jm.from_table(**given | {"probability": [1, 1], "reward": [1, 2]} | changes)


def test_an_empty_table_is_refused():
    with pytest.raises(ValueError, match="no rows"):
        build(read()[:0])


def test_dates_and_huge_integers_stay_the_labels_that_were_given():
    days = np.array(["2020-01-01", "2020-01-02"], "M8[D]")
    mdp = jm.from_table(days, [2**62 + 1, 0.5], days[::-1], [1, 1], [0, 0], initial=days[1])
    assert (mdp.state_labels, mdp.action_labels) == (tuple(days.tolist()), (0.5, 2**62 + 1))
    assert mdp.initial.tolist() == [0, 1]
