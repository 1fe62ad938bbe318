"""What the pictures hold, read back from their artists."""

from types import SimpleNamespace

import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.quiver import Quiver
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm

matplotlib.use("Agg")

WORLD = ["S.#", "..G"]
UP, RIGHT, DOWN, LEFT = (0, -1), (1, 0), (0, 1), (-1, 0)
"""As (x, y), where y counts rows downwards."""


@pytest.fixture(autouse=True)
def rendered():
    """Many of matplotlib's complaints come only when a figure is drawn."""
    yield
    try:
        for number in plt.get_fignums():
            plt.figure(number).canvas.draw()
    finally:
        plt.close("all")


@pytest.fixture
def world():
    return jm.examples.gridworld(WORLD)


def picture(ax):
    return ax.images[0].get_array().filled(np.nan)


def quiver(ax):
    (arrows,) = (artist for artist in ax.collections if isinstance(artist, Quiver))
    return arrows


def arrows(ax):
    """(row, column) and direction of each arrow."""
    drawn = quiver(ax)
    assert ax.yaxis_inverted() and drawn.angles == "xy"
    return [
        ((round(y), round(x)), (np.sign(u), np.sign(v)))
        for x, y, u, v in zip(drawn.X, drawn.Y, drawn.U, drawn.V, strict=True)
    ]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def line(ax, label):
    return next(line for line in ax.lines if line.get_label().startswith(label))


def test_values_lie_in_their_cells(world):
    ax = jm.plot.values(world, [1, 2, 3, 4, 0])
    assert_array_equal(picture(ax), [[1, 2, np.nan], [3, 4, np.nan]])
    written = {(text.get_text(), *np.round(text.get_position())) for text in ax.texts}
    assert {("2.00", 1, 0), ("3.00", 0, 1), ("start", 0, 0), ("end", 2, 1)} <= written
    assert len(written) == 6


def test_a_terminal_state_keeps_a_number_that_is_not_zero(world):
    assert picture(jm.plot.values(world, [1, 2, 3, 4, 5]))[1, 2] == 5


@pytest.mark.parametrize("as_table", [False, True])
def test_arrows_follow_the_policy_and_skip_terminal_states(world, as_table, either_float):
    actions = np.array([1, 2, 0, 3, 0])
    ax = jm.plot.values(world, np.zeros(5), np.eye(4)[actions] if as_table else actions)
    assert arrows(ax) == [((0, 0), RIGHT), ((0, 1), DOWN), ((1, 0), UP), ((1, 1), LEFT)]


def test_the_area_of_an_arrow_is_its_probability(world):
    drawn = quiver(jm.plot.values(world, np.zeros(5), np.tile([0.8, 0.2, 0, 0], (5, 1))))
    areas = drawn.U**2 + drawn.V**2
    assert_allclose(areas / areas[0], [1, 0.25] * 4)


def test_a_shape_and_moves_serve_a_model_without_labels(world):
    lake = jm.examples.garnet(6, 4, 2)
    actions, moves = [0, 1, 2, 3, 0, 0], ["left", "down", (0, 1), "up"]
    ax = jm.plot.values(lake, np.arange(6), actions, shape=(2, 3), moves=moves)
    assert_array_equal(picture(ax), [[0, 1, 2], [3, 4, 5]])
    assert arrows(ax)[:4] == [((0, 0), LEFT), ((0, 1), DOWN), ((0, 2), RIGHT), ((1, 0), UP)]
    with pytest.raises(ValueError, match="Pass moves="):
        jm.plot.values(lake, np.arange(6), actions, shape=(2, 3))


@pytest.mark.parametrize(
    "relabel", [lambda row, column: (column, row), lambda row, column: (-row, column)]
)
def test_labels_that_would_turn_the_arrows_are_refused(world, relabel):
    turned = world.replace(state_labels=[relabel(*cell) for cell in world.state_labels])
    with pytest.raises(ValueError, match=r"\(x, y\) rather than"):
        jm.plot.values(turned, np.zeros(5), [0] * 5)


@pytest.mark.parametrize("layout", [["S"], ["S..G"], ["S", ".", "G"], WORLD])
@pytest.mark.parametrize("slip", [0.5, 1])
def test_thin_and_slippery_grids_are_not_taken_for_turned(layout, slip):
    world = jm.examples.gridworld(layout, slip=slip)
    ax = jm.plot.values(world, np.zeros(world.num_states), [1] * world.num_states)
    assert arrows(ax)[0] == ((0, 0), RIGHT)


@pytest.mark.parametrize("shape", [(90, 120), (1, 200)])
def test_a_large_grid_has_no_numbers_and_few_arrows(shape):
    world = jm.examples.gridworld(["." * shape[1]] * shape[0])
    ax = jm.plot.values(world, np.arange(world.num_states), np.ones(world.num_states, int))
    assert not ax.texts and 10 < quiver(ax).N <= 32 * 32
    assert ax.get_xlim() == (-0.5, shape[1] - 0.5)


def test_occupancy_on_a_grid_sums_over_actions(world):
    table = np.arange(20).reshape(5, 4)
    ax = jm.plot.occupancy(world, table)
    assert_array_equal(picture(ax), [[6, 22, np.nan], [38, 54, 70]])
    assert ax.images[0].norm.vmin == 0


def test_occupancy_without_a_grid_is_a_table():
    table = np.arange(6).reshape(3, 2)
    ax = jm.plot.occupancy(jm.examples.forest(), table)
    assert_array_equal(picture(ax), table.T)
    assert [text.get_text() for text in ax.get_yticklabels()] == ["wait", "cut"]


def test_one_state_among_thousands_stays_visible():
    table = np.zeros((3001, 2))
    table[1234, 1] = 1
    ax = jm.plot.occupancy(jm.examples.forest(3001), table)
    ax.figure.canvas.draw()
    pixels = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3]
    x, y = ax.transData.transform([(1240, 1), (1240, 0), (1300, 1)]).astype(int).T
    assert_allclose(pixels[y, x] / 255, plt.get_cmap("magma")([1.0, 0, 0])[:, :3], atol=0.01)


def test_along_gamma_sorts_and_marks_the_breakpoints_in_range():
    ax = jm.plot.along_gamma([0.9, 0.1, 0.5], [[9, 90], [1, 10], [5, 50]], breakpoints=[0.3, 0.95])
    assert_array_equal(line(ax, "state 1").get_xydata(), [[0.1, 10], [0.5, 50], [0.9, 90]])
    assert_array_equal(line(ax, "policy changes").get_xdata(), [0.3, 0.3])
    assert [text.get_text() for text in ax.texts] == ["0.3"]
    assert legend(ax) == ["state 0", "state 1", "policy changes"]


def test_many_curves_are_sampled_inside_their_whole_range():
    table = np.zeros((2, 5000))
    table[:, 1] = 7
    ax = jm.plot.along_gamma([0, 0.5], table)
    assert len(ax.lines) == 50 and legend(ax) == ["50 of 5,000 curves"]
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == 7


def test_convergence_shows_each_change_under_its_bound():
    result = jm.evaluate(jm.examples.mars_rover(), 0.5, method="iterative", history=500)
    ax = jm.plot.convergence(result, 0.5)
    steps, changes = line(ax, "γ = 0.5").get_data()
    assert_array_equal(steps, np.arange(1, result.steps + 1))
    assert_array_equal(changes, result.history[: result.steps])
    assert_allclose(line(ax, "bound").get_ydata(), 10 * 0.5 ** (steps - 1))
    assert [[result.steps, result.error_bound]] in [x.get_xydata().tolist() for x in ax.lines]
    assert ax.get_yscale() == "log"

    assert jm.plot.convergence(result, 0.5, label="again", ax=ax) is ax
    assert len(legend(ax)) == 4


def test_a_short_history_says_how_much_it_covers():
    result = jm.Evaluation(np.ones(3), 1e-6, True, 90, np.array([1, 0.5]))
    assert legend(jm.plot.convergence(result))[0] == "change, first 2 of 90 steps"


def test_convergence_of_one_step_at_gamma_zero():
    result = jm.evaluate(jm.examples.mars_rover(), 0.0, method="iterative", history=500)
    assert line(jm.plot.convergence(result, 0), "γ = 0").get_ydata()[0] == 10


def test_estimates_have_bars_of_two_standard_errors():
    estimate = jm.Estimate(np.array([1.0, 2.0]), np.array([0.5, 0.25]), 0.0, 9)
    ax = jm.plot.estimates(estimate, [1.5, 2.5])
    assert_array_equal(ax.collections[0].get_segments(), [[[0, 0], [0, 2]], [[1, 1.5], [1, 2.5]]])
    assert_array_equal(line(ax, "exact").get_ydata(), [1.5, 2.5])


def test_estimates_own_up_to_what_they_leave_out():
    ax = jm.plot.estimates(jm.Estimate(np.arange(1000.0), np.full(1000, np.inf), 0.0, 9))
    assert legend(ax) == ["Monte Carlo, error unknown"]
    assert ax.get_xlabel() == "state (50 of 1,000 shown)"


def test_optimization_takes_results_batches_and_dicts():
    runs = np.arange(24.0).reshape(2, 3, 4)
    ax = jm.plot.optimization(SimpleNamespace(history=runs), labels=range(6), optimum=30)
    assert_array_equal([line.get_ydata() for line in ax.lines[:6]], runs.reshape(6, 4))
    assert_array_equal(line(ax, "optimum").get_ydata(), [30, 30])

    runs[0, 1] = np.nan
    ax = jm.plot.optimization({"Adam": runs[0], "plain": [1, 2]})
    assert legend(ax) == ["Adam, 3 curves, 1 not finite", "plain"]
    assert len({line.get_color() for line in ax.lines}) == 2


def test_labels_stay_plain_text():
    labels = ["_hidden", r"$\oops$", "$5 to $9"]
    estimate = jm.Estimate(np.ones(3), np.ones(3), 0.0, 9)
    forest = jm.examples.forest().replace(state_labels=labels)
    for texts in [
        jm.plot.along_gamma([0, 1], np.ones((2, 3)), labels=labels).get_legend().get_texts(),
        jm.plot.optimization(dict.fromkeys(labels, (1, 2))).get_legend().get_texts(),
        jm.plot.estimates(estimate, labels=labels).get_xticklabels(),
        jm.plot.occupancy(forest, np.ones(3)).get_xticklabels(),
    ]:
        shown = [text.get_text().lstrip("\u200b") for text in texts]
        assert shown == [label.replace("$", r"\$") for label in labels]


ONES = np.ones(5)
NO_HISTORY = jm.Evaluation(ONES, 0.0, True, 1, np.zeros(0))
BATCH = jm.Estimate(np.ones((2, 5)), np.ones((2, 5)), 0.0, 9)
MISTAKES = {
    r"shape \(5,\), not \(2, 5\)": lambda m: jm.plot.values(m, [ONES, ONES]),
    r"values\[1\] is nan": lambda m: jm.plot.values(m, [0, np.nan, 0, 0, 0]),
    r"Pass its \.values\.": lambda m: jm.plot.values(m, NO_HISTORY),
    "pick one entry": lambda m: jm.plot.values(m, ONES, np.ones((2, 5, 4)) / 4),
    "has 6 cells, but the model has 5": lambda m: jm.plot.values(m, ONES, shape=(2, 3)),
    r"must be \(rows, columns\)": lambda m: jm.plot.values(m, ONES, shape=5),
    "have no grid": lambda m: jm.plot.values(m.replace(state_labels=None), ONES),
    "takes action 4": lambda m: jm.plot.values(m, ONES, [4] * 5),
    "moves has 1 entries": lambda m: jm.plot.values(m, ONES, [0] * 5, moves=["up"]),
    "'u', which is not a move": lambda m: jm.plot.values(m, ONES, [0] * 5, moves=list("urdl")),
    "plot it outside": lambda m: jax.jit(lambda values: jm.plot.values(m, values))(ONES),
    "one matplotlib Axes": lambda m: jm.plot.values(m, ONES, ax=np.empty(2, object)),
    "must be a jaxmdp.MRP": lambda m: jm.plot.values(ONES, m),
    "must be at least 0": lambda m: jm.plot.occupancy(m, -ONES),
    r"\(5,\) or \(5, 4\)": lambda m: jm.plot.occupancy(m, np.ones((4, 5))),
    "a row for each gamma": lambda m: jm.plot.along_gamma([0, 0.5], np.ones((5, 2))),
    "is 2.0. It must be between": lambda m: jm.plot.along_gamma([0, 2], [1, 1]),
    "must hold 1 names": lambda m: jm.plot.optimization(ONES, labels=["a", "b"]),
    "is empty": lambda m: jm.plot.optimization([]),
    "optimum must have shape": lambda m: jm.plot.optimization(ONES, optimum=[1, 2]),
    "Pass history=n": lambda m: jm.plot.convergence(NO_HISTORY),
    "result of jaxmdp.evaluate": lambda m: jm.plot.convergence(ONES),
    "is a batch": lambda m: jm.plot.estimates(BATCH),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_leaves_no_figure(world, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message](world)
    assert not plt.get_fignums()


def test_a_state_worth_minus_infinity_is_black():
    ax = jm.plot.values(jm.examples.gridworld(["S.G"]), [-np.inf, 1, 0])
    assert ax.images[1].get_array()[0].tolist() == [0, None, 1]
    assert {"-inf", "1.00"} <= {text.get_text() for text in ax.texts}


def test_gaps_to_each_optimum_as_a_median_in_a_band():
    optima, gaps = np.arange(1.0, 7), np.outer([1, 2, 3, 4, 5, np.nan], [0.1, 0.01, 0])
    runs = {"runs": optima[:, None] - gaps}
    ax = jm.plot.optimization(runs, optimum={"runs": optima}, gap=True, band=0.5)
    assert ax.get_yscale() == "log"
    assert_allclose(ax.lines[0].get_ydata(), [0.3, 0.03, 3 * np.finfo(float).eps])
    edge = ax.collections[0].get_paths()[0].vertices
    assert_allclose(np.unique(edge[edge[:, 0] == 0, 1]), [0.2, 0.4])
    assert ax.lines[0].get_label() == "runs, median and 50% of 5, 1 not finite"
    with pytest.raises(ValueError, match="above its optimum"):
        jm.plot.optimization(runs, optimum=optima[::-1], gap=True)


def test_arrows_of_a_softmax(world):
    logits = np.where(np.arange(4) == 1, 0, -50) * np.ones((5, 1))
    given, plain = (jm.plot.values(world, np.zeros(5), p) for p in (jm.Softmax(logits), [1] * 5))
    assert_allclose(*(ax.findobj(Quiver)[0].U for ax in (given, plain)))


def test_gamma_as_an_effective_horizon():
    ax = jm.plot.along_gamma([0.99, 0, 0.9], [3, 1, 2], breakpoints=[0.5], effective_horizon=True)
    assert ax.get_xscale() == "log"
    assert_allclose(ax.lines[0].get_xydata(), [[1, 1], [10, 2], [100, 3]])
    assert_allclose(ax.lines[1].get_xdata(), 2)
    with pytest.raises(ValueError, match="infinite"):
        jm.plot.along_gamma([0, 1], [1, 2], effective_horizon=True)
