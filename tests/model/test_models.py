"""Building models: what is accepted, what is refused, and what the refusal says."""

import pickle
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxmdp as jm
from tests import oracle
from tests.forms import FORMS, two_state
from tests.oracle import assert_close

P, R, POLICY = oracle.random_mdp(0, 3, 2)


def changed(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


BAD_VALUES = [
    (
        {"transitions": changed(P, (1, 0), [1.5, -0.5, 0])},
        r"state 1, action 0 give next state 1 .* -0\.5",
    ),
    ({"transitions": changed(P, (1, 0, 2), np.nan)}, "state 1, action 0 give next state 2 .* nan"),
    ({"transitions": changed(P, (2, 1), 0.33333)}, r"state 2, action 1 sum to 0\.99999"),
    ({"transitions": changed(P, (2, 1), 0)}, "sum to 0.*terminal.*mask"),
    ({"rewards": changed(R, (0, 1), np.nan)}, "nan at state 0, action 1"),
    ({"rewards": changed(R, (0, 1), np.inf)}, "inf at state 0, action 1"),
    ({"action_mask": changed(np.ones((3, 2), bool), 2, False)}, "state 2.*terminal.*-inf"),
    ({"action_mask": np.full((3, 2), 2)}, "a boolean"),
    ({"terminal": np.array([1])}, "state 1.*terminal.*on arrival.*leave it out"),
    ({"terminal": np.array([3])}, "is 3.*states run from 0 to 2"),
    ({"terminal": np.array([-1]), "rewards": 0 * R}, "is -1.*states run"),
    ({"terminal": np.array([0, 0, 1]), "rewards": 0 * R}, "more than once"),
    ({"initial": np.array(3)}, "initial is 3"),
    ({"initial": np.array([0.5, 0.6, 0])}, r"initial sums to 1\.1"),
    ({"initial": np.array([1.5, -0.5, 0])}, "initial gives state 1"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_VALUES)
def test_bad_values_raise_when_concrete_and_spoil_when_traced(changes, message):
    def build(changes):
        return jm.MDP(**{"transitions": P, "rewards": R, **changes})

    with pytest.raises(ValueError, match=message):
        build(changes)
    spoiled = jax.jit(build)(changes)
    assert np.isnan(jax.jit(jm.occupancy)(spoiled, 0.5, POLICY)).all()
    with pytest.raises(ValueError, match="constructor under jit"):
        jm.values(spoiled, 0.5, POLICY)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"transitions": P.swapaxes(0, 1)}, ValueError, "action_axis=0"),
        ({"transitions": P[:, 0]}, ValueError, "MRP"),
        ({"transitions": np.zeros((0, 2, 0))}, ValueError, "empty"),
        ({"transitions": [[[1], [1, 0]]]}, ValueError, "rectangular"),
        ({"transitions": P.astype(complex)}, TypeError, "real numbers"),
        (
            {"transitions": jm.Sparse(np.zeros((3, 2, 1)), np.ones((3, 2, 1)))},
            TypeError,
            "integers",
        ),
        (
            {"transitions": jm.Sparse(np.full((3, 2, 1), 3), np.ones((3, 2, 1)))},
            ValueError,
            "lead to state 3",
        ),
        ({"transitions": scipy.sparse.eye_array(5, 3)}, ValueError, "from_pairs"),
        ({"rewards": R.T}, ValueError, r"\(S, A\)"),
        ({"rewards": "abc"}, TypeError, "real numbers"),
        ({"rewards": None}, TypeError, "real numbers"),
        ({"terminal": [0.5]}, TypeError, "indices"),
        ({"action_axis": 2}, ValueError, "action_axis"),
        ({"state_labels": "aab"}, ValueError, "distinct"),
    ],
)
def test_wrong_shapes_and_types(changes, error, message):
    with pytest.raises(error, match=message):
        jm.MDP(**{"transitions": P, "rewards": R, **changes})


MASKED = np.array([[True, True], [True, False], [True, True]])
LEGAL_POLICY = changed(POLICY, 1, [1, 0])


@pytest.mark.parametrize(
    ("gamma", "policy", "message"),
    [
        (1.5, LEGAL_POLICY, "between 0 and 1"),
        (-0.1, LEGAL_POLICY, "between 0 and 1"),
        (np.nan, LEGAL_POLICY, "between 0 and 1"),
        (0.5, POLICY, "action 1 in state 1, which is masked"),
        (0.5, np.array([0, 1, 0]), "action 1 in state 1, which is masked"),
        (0.5, np.array([0, 0, 2]), "action 2 in state 2"),
        (0.5, np.array([-1, 0, 0]), "action -1 in state 0"),
        (0.5, changed(LEGAL_POLICY, 2, [1.5, -0.5]), r"action 1 in state 2 the probability -0\.5"),
        (0.5, changed(LEGAL_POLICY, 2, np.nan), "state 2 the probability nan"),
        (0.5, changed(LEGAL_POLICY, 0, 0.4), r"sums to 0\.8 in state 0"),
    ],
)
def test_bad_gammas_and_policies(gamma, policy, message):
    def total(rewards, gamma, policy):
        return jm.expected_return(jm.MDP(P, rewards, action_mask=MASKED), gamma, policy)

    with pytest.raises(ValueError, match=message):
        total(R, gamma, policy)
    value, gradient = jax.jit(jax.value_and_grad(total))(R, gamma, policy)
    assert np.isnan(value)
    assert np.isnan(gradient[0]).any()


def test_arguments_of_the_wrong_kind():
    mdp = jm.MDP(P, R)
    for call, message in [
        (lambda: jm.values(mdp, 0.5), "needs a policy"),
        (lambda: jm.values(two_state(), 0.5, [0, 0]), "takes no policy"),
        (lambda: jm.values(mdp, 0.5, [0.0, 1.0, 0.0]), "integer actions"),
        (lambda: jm.values(P, 0.5), "must be a jaxmdp"),
        (lambda: jm.solve(two_state(), 0.5), "needs an MDP"),
        (lambda: jm.values(two_state(), 0.5, horizon=2.5), "integer"),
        (lambda: jm.rollout(0, two_state(), horizon=2), "random key"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(ValueError, match="sweep"):
        jm.values(two_state(), [0.5, 0.9])


def test_numbers_as_users_hold_them():
    model = jm.MRP(
        [[Fraction(3, 4), Fraction(1, 4)], (0.25, 0.75)], np.array([1, 3], np.uint8), terminal=[]
    )
    assert_close(jm.values(model, Fraction(1, 2)), [8 / 3, 16 / 3])
    mdp = jm.MDP(P, R)
    assert_close(
        jm.values(mdp, 0.5, np.eye(2, dtype=int)[[0, 1, 1]]), jm.values(mdp, 0.5, [0, 1, 1])
    )


@pytest.mark.parametrize("form", FORMS.values())
def test_whatever_is_ignored_may_hold_anything(form):
    transitions = changed(changed(P, 0, np.nan), (1, 1), -3)
    rewards = changed(changed(R, 0, 0), (1, 1), np.nan)
    mdp = form(transitions, rewards, terminal=[0], action_mask=changed(MASKED, 0, False))
    expected = oracle.values(changed(P, 0, [1, 0, 0]), changed(R, 0, 0), 0.5, LEGAL_POLICY)
    assert_close(jm.values(mdp, 0.5, changed(LEGAL_POLICY, 0, np.nan)), expected)


@pytest.mark.parametrize("transitions", [P, scipy.sparse.csr_array(P.reshape(6, 3))])
def test_rewards_for_each_transition_are_averaged(transitions):
    rewards = changed(np.random.default_rng(0).normal(size=P.shape), (1, 1), -np.inf)
    mdp = jm.MDP(transitions, rewards)
    np.testing.assert_array_equal(mdp.action_mask, MASKED)
    assert_close(mdp.rewards, np.where(MASKED, (P * rewards).sum(axis=-1), 0))


def test_replace_checks_and_keeps():
    rewards = np.random.default_rng(0).normal(size=P.shape)
    mdp = jm.MDP(P, rewards, action_mask=MASKED, state_labels="xyz")
    moved = mdp.replace(transitions=P[..., ::-1])
    assert_close(moved.rewards, (P[..., ::-1] * rewards).sum(axis=-1) * MASKED)
    ending = mdp.replace(rewards=changed(R, 0, 0), terminal=[0])
    assert_close(ending.initial, [0, 0.5, 0.5])
    assert_close(ending.transitions[0], [[1, 0, 0]] * 2)
    with pytest.raises(ValueError, match="nan at state 'x'"):
        mdp.replace(rewards=np.nan * R)
    with pytest.raises(ValueError, match="did not keep"):
        ending.replace(terminal=None)
    with pytest.raises(ValueError, match="did not keep"):
        mdp.replace(transitions=P, action_mask=None)
    with pytest.raises(TypeError, match="gamma"):
        mdp.replace(gamma=0.9)
    with pytest.raises(AttributeError, match="replace"):
        mdp.rewards = R


@pytest.mark.parametrize("form", FORMS.values())
def test_a_state_whose_every_reward_is_minus_infinity_is_a_dead_end(form):
    rewards = changed(R, (1, 0), -np.inf)
    mdp = form(changed(P, 1, 0), rewards, action_mask=MASKED)
    for model in mdp, mdp.replace(initial=0), mdp.replace(rewards=mdp.rewards):
        assert model.dead_ends.tolist() == [False, True, False]
        assert model.action_mask.tolist() == MASKED.tolist()
        assert np.isneginf(model.rewards[1]).all()
        assert model.is_valid
        assert_close(model.kernel.expect(jnp.arange(3.0))[1], [1, 1])
    with pytest.raises(ValueError, match="state 1, a dead end"):
        mdp.replace(rewards=R)
    assert not mdp.replace(rewards=R, transitions=P).may_have_dead_ends
    assert not mdp.replace(terminal=[1]).may_have_dead_ends


def test_dead_ends_of_chains_pairs_and_batches():
    rewards = np.array([[1, -np.inf, 0], [1, 2, 3]])
    chains = jax.vmap(lambda r: jm.MRP(P[:, 0], r))(rewards)
    assert chains.rewards.tolist() == rewards.tolist()
    with pytest.raises(ValueError, match="-inf at state 1"):
        jm.MRP(P[:, 0], rewards[0], terminal=[1])
    assert jm.MDP.from_pairs([0, 1], [0, 1], np.eye(2), [1, -np.inf]).dead_ends[1]
    for mask in None, np.ones((2, 1), bool):
        with pytest.raises(ValueError, match="no legal action in state 1"):
            jm.MDP.from_pairs([0], [0], [[0, 1]], [1], action_mask=mask)


def test_a_model_does_not_follow_later_changes_to_its_arrays():
    transitions, rewards = np.full((64, 64), 1 / 64), np.ones((64, 64))
    model = jm.MRP(transitions, rewards)
    transitions[:], rewards[:] = 0, 5
    assert_close(jm.rollout(jax.random.key(0), model, horizon=2).rewards, [1, 1])


def test_models_pickle_and_print_briefly():
    mdp = jm.examples.garnet(20_000, 2, 3, sparse=True)
    assert repr(pickle.loads(pickle.dumps(mdp))) == repr(mdp)
    assert repr(mdp).startswith("MDP(20,000 states, 2 actions, sparse of width 3;")
    assert len(repr(mdp)) < 130


def test_a_request_that_cannot_fit_is_refused_with_its_size():
    size = 10**6
    model = jm.MRP(jm.Sparse(np.zeros((size, 1), int), np.ones((size, 1))), np.zeros(size))
    with pytest.raises(ValueError, match="8,000 GB"):
        jm.successor_matrix(model, 0.9)
    with pytest.raises(ValueError, match="80 GB"):
        jm.sweep(model, np.linspace(0, 0.9, 10**4))


def test_function_models_are_checked():
    def build(step, tabulate):
        return jm.MDP.from_function(lambda _, *indices: step(*indices), 3, 2, 2, tabulate=tabulate)

    for tabulate in (True, False):
        with pytest.raises(ValueError, match="state 2, action 0 lead to state 3"):
            build(lambda s, a, o: (s + o, 0.5, 0), tabulate)
        with pytest.raises(ValueError, match=r"sum to 1\.2"):
            build(lambda s, a, o: (s, 0.6, 0), tabulate)
        with pytest.raises(TypeError, match="integer next state"):
            build(lambda s, a, o: (jnp.sqrt(s), 0.5, 0), tabulate)


def test_float32_overflow_is_an_error(float32):
    with pytest.raises(ValueError, match="finite in float32"):
        jm.MRP([[1]], [1e39])
    with pytest.raises(jm.ConvergenceError, match="overflows float32"):
        jm.values(jm.MRP([[1]], [1e38]), 0.9)


@pytest.mark.thorough
def test_a_bad_row_spoils_its_own_gradient():
    def value(stay):
        return jm.values(jm.MRP([[stay, 1 - stay], [0, 1]], [1, 0]), 0.9)[0]

    assert jax.grad(value)(0.5) == pytest.approx(0.9 / 0.55**2)
    assert np.isnan(jax.value_and_grad(value)(1.2)).all()
    assert np.isnan(jax.grad(lambda p: jax.vmap(value)(p + np.array([0, 0.9])).sum())(0.5))


def test_no_entry_of_a_failed_result_is_finite():
    assert np.isnan(jax.jit(jm.solve)(jm.MDP(P, R), 1.5).policy).all()
    assert np.isnan(jax.jit(jm.occupancy)(jm.MDP(P, R), 1.5, np.zeros(3, int))).all()
    assert np.isnan(jax.grad(jm.expected_return, 1)(jm.MRP([[1]], [1]), 1.0))


def test_an_ignored_row_leaves_the_gradient_alone():
    def value(weight):
        mdp = jm.MDP([[[1], [np.nan]]], weight * jnp.ones((1, 2, 1)), action_mask=[[True, False]])
        return jm.values(mdp, 0.9, [0])[0]

    assert jax.grad(value)(1.0) == pytest.approx(10)


def test_rewards_that_read_two_ways_are_refused():
    successors, rewards = [[1, 0], [1, 0]], [[0, 5], [0, 0]]
    transitions = jm.Sparse(successors, [[1, 0], [1, 0]])
    with pytest.raises(ValueError, match="next states or the 2 listed"):
        jm.MRP(transitions, rewards)
    assert_close(jm.MRP(transitions, jm.Sparse(successors, [[7, 0], [0, 0]])).rewards, [7, 0])
    assert_close(jm.MRP(jm.Sparse([[1], [1]], [[1], [1]]), rewards).rewards, [5, 0])
    square = jm.MDP(np.full((2, 2, 2), 0.5), np.zeros(2), action_axis=0)
    with pytest.raises(ValueError, match="action_axis again"):
        square.replace(rewards=np.ones((2, 2, 2)))


def test_replace_inside_jit_keeps_a_given_start():
    model = jm.MRP(np.full((2, 2), 0.5), np.zeros((2, 2)), initial=[0.5, 0.5])
    assert_close(jax.jit(lambda: model.replace(terminal=[1]).initial)(), [0.5, 0.5])
    assert_close(jax.jit(lambda: model.replace(initial=0).initial)(), [1, 0])


STATES, ACTIONS = ["a", "b", "c"], ["x", "y"]
NAMES = {"state_labels": STATES, "action_labels": ACTIONS}


def shuffled(array, columns=ACTIONS):
    """The same cells under the same labels, in another order."""
    if np.ndim(array) == 1:
        return pd.Series(array, STATES).iloc[[1, 2, 0]]
    return pd.DataFrame(array, STATES, columns).iloc[[1, 2, 0], ::-1]


def test_pandas_arguments_of_a_model_are_read_by_label():
    plain = {
        "rewards": changed(R, 0, 0),
        "initial": [0.125, 0.25, 0.625],
        "terminal": [True, False, False],
        "action_mask": changed(np.ones((3, 2), bool), (1, 0), False),
    }
    labelled = {name: shuffled(array) for name, array in plain.items()}
    labelled |= {"transitions": [shuffled(P[:, a], STATES) for a in range(2)], "action_axis": 0}
    expected = jax.tree.leaves(jm.MDP(P, **plain))
    for mdp in jm.MDP(**labelled, **NAMES), jm.MDP(P, R, **NAMES).replace(**labelled):
        for leaf, wanted in zip(jax.tree.leaves(mdp), expected, strict=True):
            assert_close(leaf, wanted)
    chain = jm.MRP(shuffled(P[:, 0], STATES), shuffled(P[:, 1], STATES), state_labels=STATES)
    assert_close(chain.rewards, (P[:, 0] * P[:, 1]).sum(axis=1))


def test_pandas_arguments_of_a_call_are_read_by_label():
    mdp, values = jm.MDP(P, R, **NAMES), np.array([1.0, 2.0, 4.0])
    table = R + 0.5 * P @ values
    assert_close(jm.backup(mdp, 0.5, shuffled(values), shuffled(POLICY)), (POLICY * table).sum(1))
    assert_close(jm.backup(mdp, 0.5, pd.Series(values), shuffled([1, 0, 0])), table.flat[[1, 2, 4]])
    assert_close(jm.softmax_policy(mdp, shuffled(np.log(POLICY))), POLICY)
    assert_close(jm.sweep(mdp, [0], [shuffled(POLICY)]), [[(POLICY * R).sum(axis=1)]])
    with pytest.raises(TypeError, match="to_numpy"):
        jm.objectives.imitation(shuffled(POLICY / 3))


@pytest.mark.parametrize(
    ("labels", "index", "complaint"),
    [
        (None, [2, 0, 1], r"old row numbers.*\.sort_index.*\.to_numpy"),
        ([2, 0, 1], [0, 1, 2], r"old row numbers.*\.reindex"),
        (STATES, ["b", "a", "d"], "state 'c' is missing"),
        (STATES, ["b", "a", "a"], "state 'c' is missing"),
    ],
)
def test_an_index_that_cannot_be_matched_is_refused(labels, index, complaint):
    with pytest.raises(ValueError, match=complaint):
        jm.MDP(P, pd.Series([1, 2, 3], index), state_labels=labels)


def test_without_labels_pandas_arguments_must_share_an_order():
    with pytest.raises(ValueError, match=r"axes of transitions .* different orders"):
        jm.MRP(shuffled(P[:, 0], STATES), R[:, 0])
    with pytest.raises(ValueError, match=r"transitions and rewards .* different orders"):
        jm.MRP(pd.DataFrame(P[:, 0], STATES, STATES), shuffled(R[:, 0]))
