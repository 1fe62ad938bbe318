"""Each script runs as a user runs it, and prints the finding that the docs report."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from experiments.benchmark import report, timing
from experiments.benchmark.row import Draw, Peer, Row, ready

ROOT = Path(__file__).parents[1]
EXPERIMENTS = ROOT / "experiments"
NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"
# SciPy itself calls a function that the newest NumPy deprecates.
WARNINGS = ["-W", "error", "-W", "ignore:numpy.isfortran is deprecated"]


@pytest.fixture
def run(tmp_path):
    """Runs a script in a process of its own, since some turn on float64, and gives its output."""
    shutil.copytree(EXPERIMENTS / "data", tmp_path / "experiments/data")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "Agg", "PYTHONUTF8": "1"}
    environment.pop("JAX_ENABLE_X64", None)

    def run(name, *, figures=1, folder=".", optimized=False):
        if optimized:
            for setting in ("JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"):
                environment.pop(setting, None)
        # As in a notebook, there is no __file__.
        source = (EXPERIMENTS / f"{name}.py").read_text(encoding="utf-8")
        result = subprocess.run(
            [sys.executable, *WARNINGS, "-c", source],
            cwd=tmp_path / folder,
            env=environment,
            capture_output=True,
            encoding="utf-8",
        )
        assert result.returncode == 0, result.stderr
        assert len(list(tmp_path.glob(f"experiments/figures/{name}*.png"))) == figures
        return result.stdout

    return run


def after(output, words):
    """The numbers that follow `words`, on the first line that has them."""
    assert words in output, output
    rest = output.partition(words)[2].partition("\n")[0]
    return [float(number) for number in re.findall(NUMBER, rest)]


def test_tour(run):
    output = run("tour", figures=3, optimized=True)
    paths = ["[3, 4, 5, 6]:", "[3, 3, 4, 3]:", "[3, 2, 1, 0]:"]
    assert [after(output, path) for path in paths] == [[1.25], [0], [0.125]]

    published = [1.53, 0.37, 0.13, 0.22, 0.85, 3.59, 15.31]
    assert after(output, "linear solve") == after(output, "  backups") == published
    misses = np.abs(np.subtract(after(output, "Monte Carlo"), published))
    assert (misses <= 4 * np.array(after(output, "standard error")) + 0.01).all()

    # The error shrinks by γ at each backup, from the largest value to a rounding of the smallest.
    for gamma in (0.5, 0.9, 0.99):
        values = after(output, f"  γ = {gamma} ")
        expected = np.log(2.0**-24 * min(values) / max(values)) / np.log(gamma)
        assert_allclose(after(output, f"  γ = {gamma}:")[0], expected, rtol=0.1)
    last_values = [after(output, f"  γ = {gamma} ")[6] for gamma in (0, 0.5, 0.9, 0.99)]
    assert last_values == [10, 15.31, 40.97, 197.30]
    assert after(output, " 5 steps give")[1] > 10 and after(output, "110 steps give")[1] <= 1e-3
    assert "never ends" in output
    assert "200 backups give V[3] = 306.43, converged: False" in output

    assert after(output, "(policies, gammas, states) =") == [8, 256, 1000]
    at_random, greedy = after(output, "a step pays")
    assert abs(at_random - 0.5) < 0.02 and greedy > 0.78  # The best of four uniforms averages 0.8.
    short, middle, far = after(output, "its length is")
    assert 0 < 10 * short < middle < far
    first, reached, best = after(output, "the return rises from")
    assert first < 0.1 < best and abs(reached - best) < 1e-3


@pytest.mark.thorough
def test_policy_gradients(run):
    output = run("policy_gradients")
    assert max(after(output, "  plain")) < 1e-6
    steps = {name: after(output, name)[-1] for name in ("natural", "Adam", "entropy-regularised")}
    assert 1 <= steps["natural"] < min(steps["Adam"], steps["entropy-regularised"])
    assert all(1 <= count < 100 for count in after(output, "natural"))


@pytest.mark.thorough
def test_value_polytope(run):
    output = run("value_polytope")
    staying = np.array([[0.95, 0.05], [0.05, 0.95]])
    best = np.linalg.solve(np.eye(2) - 0.7 * staying, [0.5, 0.3])
    assert_allclose(after(output, "V* =")[:2], best, atol=1e-3)
    assert "more than" not in output
    assert after(output, "natural:") < after(output, "plain:")


@pytest.mark.thorough
def test_discount_path(run):
    # Each breakpoint equates two discounted prizes: γ = 3γ², 1 = 3γ³ and 3 = 5γ².
    found = re.findall(rf"at γ = ({NUMBER}), cell (.*)", run("discount_path"))
    gammas, changes = zip(*found, strict=True)
    assert_allclose(np.array(gammas, float), [1 / 3, 3 ** (-1 / 3), 0.6**0.5], atol=1e-6)
    assert changes == (
        "(0, 1) turns from left to right",
        "(0, 0) turns from down to right",
        "(0, 3) turns from down to right",
    )


@pytest.mark.thorough
def test_exploration_and_budgets(run):
    output = run("exploration_and_budgets")
    (cells,) = after(output, "out of")
    assert after(output, "random walk:")[0] < 0.7 * cells
    assert 0.99 * cells < after(output, "maximum entropy:")[0] <= cells

    rows = re.findall(rf"budget ({NUMBER}): return ({NUMBER}), multiplier ({NUMBER})", output)
    budgets, returns, multipliers = np.array(rows, float).T
    slopes = np.diff(returns) / np.diff(budgets)
    # The frontier is concave, and its slope is the multiplier.
    assert (multipliers[1:] <= 1.02 * slopes).all() and (slopes <= 1.02 * multipliers[:-1]).all()
    assert multipliers[0] > 0 == multipliers[-1]


@pytest.mark.thorough
def test_bus_engine_gives_rusts_estimates(run):
    output = run("bus_engine", folder="experiments")
    (cost, cost_error), (theta, theta_error) = after(output, "RC ="), after(output, "θ =")
    assert [cost, theta, *after(output, "log-likelihood")] == [10.075, 2.293, 163.584]
    assert_allclose([cost_error, theta_error], [1.351, 0.554], atol=2e-3)


@pytest.mark.thorough
def test_aiyagari(run):
    output = run("aiyagari")
    rate, steps = after(output, "clears at")
    capital, riskless_rate = after(output, "capital is")
    assert rate < riskless_rate and steps <= 4
    assert_allclose(0.36 * capital**-0.64 - 0.08, rate / 100, atol=2e-5)
    assert_allclose(*after(output, "by autodiff"), rtol=1e-5)


def test_the_tutorial_is_stored_without_outputs():
    cells = json.loads((EXPERIMENTS / "tutorial.ipynb").read_text(encoding="utf-8"))["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.thorough
def test_random_models(run):
    output = run("random_models")
    assert_allclose(after(output, "softmax:"), 3.2e-3, rtol=0.1)
    assert_allclose(after(output, "entropy-regularised:"), 6.6e-4, rtol=0.2)
    assert max(after(output, "natural:")) < 1e-6
    assert max(after(output, "projected:")) < 1e-12


@pytest.mark.thorough
def test_sampled_against_exact(run):
    output = run("sampled_against_exact")
    biased, unbiased, plain = (after(output, f"{x}:") for x in ("GAE(0)", "GAE(1)", "REINFORCE"))
    assert biased[0] > 20 * biased[1] and unbiased[0] < 2 * unbiased[1] and plain[0] < 2 * plain[1]
    assert_allclose([biased[2], unbiased[2], plain[2]], [0.49, 1.03, 63.9], rtol=0.05)
    for method in ("TD(0):", "TD(0.8):", "Q-learning:"):
        early, later, last = after(output, method)
        assert early > later > last and last < 0.06


@pytest.mark.thorough
def test_inverse_rl(run):
    output = run("inverse_rl")
    _, learned, true = after(output, "Loss for each action:")
    assert abs(learned - true) < 0.002
    assert_allclose(*after(output, "Mud costs"), atol=0.15)
    assert_allclose(*after(output, "on the unseen map:"), atol=0.15)


def benchmark(*arguments):
    command = [sys.executable, "-m", "experiments.benchmark", *arguments]
    environment = os.environ | {"PYTHONUTF8": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, encoding="utf-8")


def test_the_quick_benchmark_prints_a_table_for_each_group():
    result = benchmark("--quick", "structure/one reward", "Returns")
    assert result.returncode == 0, result.stderr
    assert re.findall("^## (.*)", result.stdout, re.M) == ["structure", "sampling"]
    assert re.findall(r"MB \| (SciPy splu|JAX scan).*× \|", result.stdout) == [
        "SciPy splu",
        "JAX scan",
    ]


def test_the_benchmark_counts_only_peers_that_are_right_in_every_entry():
    answer = np.array([1.0, 1e-20, 2.0, 3.0])

    def build(_):
        sloppy = ready(np.add, answer, 1e-16)
        sliced = Peer(lambda: lambda: answer[::2], stride=2)
        yield Row("", lambda: answer, {"sloppy": sloppy, "sliced": sliced})
        yield Row("", lambda: answer, {"sloppy": sloppy})

    confirmed, unconfirmed = timing.run("row", build, Draw(0, 0, 1, True, True))
    assert (list(confirmed.right), list(confirmed.wrong)) == (["sliced"], ["sloppy"])
    assert unconfirmed.is_unconfirmed and unconfirmed.merit < confirmed.merit
    assert "DIFFERS" in report.table([unconfirmed], {})


def test_three_draws_span_half_to_twice_the_nominal_size():
    sizes = np.array([[Draw(s, i, 3, False, True).size(1000) for i in range(3)] for s in range(99)])
    assert_allclose(
        [sizes.min(axis=0), sizes.max(axis=0)], [[500, 794, 1260], [794, 1260, 2000]], 0.03
    )


@pytest.mark.thorough
def test_every_row_of_the_quick_benchmark_agrees_with_a_peer():
    result = benchmark("--quick", "all")
    assert result.returncode == 0, result.stderr
