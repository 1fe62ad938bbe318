"""Labels, labelled arrays and other containers, as users hold them."""

import datetime

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import xarray as xr
from jax.experimental.sparse import BCOO, BCSR

import jaxmdp as jm
from tests import oracle
from tests.oracle import assert_close

P, R, POLICY = oracle.random_mdp(0, 3, 2)
STATES, ACTIONS = ["a", "b", "c"], ["x", "y"]
NAMES = {"state_labels": STATES, "action_labels": ACTIONS}


def test_xarray_and_polars_are_read_by_label():
    rewards = xr.DataArray(R, {"s": STATES, "a": ACTIONS})[[2, 0, 1], ::-1]
    transitions = xr.DataArray(P, {"s": STATES, "a": ACTIONS, "t": STATES})[::-1, :, [1, 2, 0]]
    assert_close(jm.MDP(transitions, rewards, **NAMES).transitions, P)
    frame = pl.DataFrame({"y": R[:, 1], "x": R[:, 0]})
    for given in rewards, frame, pl.from_numpy(R), xr.DataArray(R):
        assert_close(jm.MDP(P, given, **NAMES).rewards, R)
    numbered = frame.rename({"y": "20", "x": "10"})
    assert_close(jm.MDP(P, numbered, action_labels=[10, 20]).rewards, R)
    with pytest.raises(ValueError, match="different orders"):
        jm.MDP(transitions, rewards)
    with pytest.raises(TypeError, match="the cell 'a'"):
        jm.MDP(P, frame.with_columns(state=pl.Series(STATES)))


@pytest.mark.parametrize(
    ("rows", "columns"),
    [(["ad", "cart"], ["cart", "paid"]), ([0, 1], [1, 2]), (["ad", "mail"], ["lost", "paid"])],
)
def test_a_matrix_whose_axes_name_different_states_is_refused(rows, columns):
    with pytest.raises(ValueError, match=f"same states.*{rows[0]}.*{columns[1]}"):
        jm.MRP(pd.DataFrame(0.5, rows, columns), [1, 2])


def test_axes_that_do_not_disagree_are_read_by_position():
    for rows, columns in ([0, 1], ["a", "b"]), ([5, 6], ["5", "6"]):
        assert jm.MRP(pd.DataFrame(0.5, rows, columns), pd.Series([1, 2])).rewards[1] == 2


def test_start_and_terminal_states_go_by_label():
    mdp = jm.MDP(P, 0 * R, **NAMES)
    for terminal in "b", ["b"], {"b"}, {"b": True, "c": False}, np.array(["b"]), pl.Series(["b"]):
        assert mdp.replace(terminal=terminal).terminal.tolist() == [False, True, False]
    assert mdp.replace(initial="c").initial.tolist() == [0, 0, 1]
    assert mdp.replace(initial={"c": 0.75, "a": 0.25}).initial.tolist() == [0.25, 0, 0.75]
    with pytest.raises(ValueError, match="names 'd', which is not one of the states: 'a', 'b'"):
        mdp.replace(initial="d")
    numbered = mdp.replace(state_labels=[2, 1, 0])
    assert [numbered.replace(initial=start).initial.argmax() for start in (0, {0: 1})] == [0, 2]


def test_labels_with_two_axes_become_tuples():
    mdp = jm.MDP(P, 0 * R, state_labels=np.array([[0, 0], [0, 1], [1, 0]]), terminal=[(1, 0)])
    assert mdp.state_labels == ((0, 0), (0, 1), (1, 0))
    assert mdp.terminal.tolist() == [False, False, True]
    assert mdp.replace(initial=(0, 1)).initial.tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match="one label or several indices"):
        mdp.replace(terminal=(0, 1))


def test_times_stay_times():
    days = np.array(["2020-01-01", "2020-01-02", "2020-01-03"], "datetime64[ns]")
    expected = tuple(datetime.datetime(2020, 1, day) for day in (1, 2, 3))
    chain = jm.MRP(P[:, 0], pd.Series(R[:, 0], days)[::-1], state_labels=days, initial=days[1])
    assert (chain.state_labels, chain.initial[1]) == (expected, 1)
    assert_close(chain.rewards, R[:, 0])
    go = xr.DataArray(["go"] * 3)
    table = jm.from_table(days, go, days, xr.DataArray([1, 1, 1]), [0, 0, 0], terminal=days[2:])
    assert (table.state_labels, table.action_labels) == (expected, ("go",))


def test_labels_that_differ_in_case_must_both_be_meant():
    with pytest.raises(ValueError, match="'Run' and 'run' differ only in case"):
        jm.from_table(["a", "b"], ["run", "Run"], ["b", "a"], [1, 1], [0, 0])
    with pytest.raises(ValueError, match="'A' and 'a' differ only in case"):
        jm.from_table(["a", "A"], ["run", "mend"], ["a", "a"], [1, 1], [0, 0])
    assert jm.from_table(["Aa", "aa"], [0, 0], ["aa", "Aa"], [1, 1], [0, 0]).num_states == 2


def objects(parts):
    array = np.empty(len(parts), object)
    array[:] = list(parts)
    return array


@pytest.mark.parametrize(
    ("convert", "axis"),
    [
        (lambda p: BCOO.fromdense(p, nse=30), 1),
        (lambda p: BCSR.fromdense(p.reshape(6, 3)), 1),
        (lambda p: [BCOO.fromdense(p[:, a]) for a in range(2)], 1),
        (scipy.sparse.coo_array, 1),
        (lambda p: scipy.sparse.coo_array(p.swapaxes(0, 1)), 0),
        (lambda p: objects(p.swapaxes(0, 1)), 0),
    ],
)
def test_other_containers_give_the_same_model(convert, axis):
    mdp = jm.MDP(convert(P), R, action_axis=axis)
    assert_close(mdp.kernel.expect(jnp.asarray(R[:, 0])), P @ R[:, 0])


def test_a_missing_cell_counts_as_nan():
    rewards = pd.DataFrame(R).astype("Float64")
    rewards.iloc[1, 0] = pd.NA
    with pytest.raises(ValueError, match="nan at state 1, action 0"):
        jm.MDP(P, rewards)
    assert jm.MDP(P, rewards, action_mask=rewards.notna()).rewards[1, 0] == 0


def test_messages_name_the_cause():
    for form in np.array, scipy.sparse.csr_array:
        with pytest.raises(ValueError, match="The columns do: transpose"):
            jm.MRP(form([[0.9, 0.5], [0.1, 0.5]]), [0, 1])
    with pytest.raises(TypeError, match=r"traced BCOO.*jaxmdp\.Sparse"):
        jax.jit(jm.MDP)(BCOO.fromdense(P), R)
    with pytest.raises(ValueError, match="action_axis"):
        jm.MDP(scipy.sparse.coo_array(P.swapaxes(0, 1)), R)


def test_params_may_be_a_network():
    network = eqx.nn.MLP("scalar", "scalar", 2, 1, activation=jnp.tanh, key=jax.random.key(0))

    def rewards(network):
        mdp = jm.MDP.from_function(lambda f, s, a, o: (s, 1.0, f(1.0 * s)), 3, 1, 1, params=network)
        return mdp.rewards.sum()

    expected = eqx.filter_grad(lambda f: jax.vmap(f)(jnp.arange(3.0)).sum())(network)
    jax.tree.map(assert_close, eqx.filter_jit(eqx.filter_grad(rewards))(network), expected)


@pytest.mark.parametrize("tabulate", [True, False])
@pytest.mark.parametrize("rule", ["mask", "mask and guard", "reward"])
def test_an_ignored_outcome_leaves_the_gradient_in_params_alone(rule, tabulate):
    def step(power, stock, saved, _):
        reward = (stock - saved + 0.5) ** power
        guard = {"mask": reward, "mask and guard": 0.0, "reward": -jnp.inf}[rule]
        return saved, 1.0, jnp.where(saved <= stock, reward, guard)

    def total(power):
        mask = None if rule == "reward" else np.tri(3, dtype=bool)
        options = {"params": power, "tabulate": tabulate, "action_mask": mask}
        mdp = jm.MDP.from_function(step, 3, 3, 1, **options)
        return jm.backup(mdp, 0.5, np.zeros(3), [0, 0, 0]).sum()

    eaten = np.arange(3) + 0.5
    assert jax.jit(jax.grad(total))(0.5) == pytest.approx(np.sqrt(eaten) @ np.log(eaten))
