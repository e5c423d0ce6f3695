import numpy as np
import pytest

from experiments import results
from experiments.__main__ import main
from experiments.studies.convergence import effects
from sgdx import theory


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("results")
    main(["convergence", "--quick", "--out", str(out)])
    return out / "convergence-quick"


@pytest.fixture
def saved(folder):
    return results.load(folder / "results.json")


def test_every_run_stays_under_its_bound_and_comes_near_it(saved, folder):
    for title, (_, measured, bound) in saved["theorems"].items():
        # One step's bound is nearly an equality, so a mean of 16 runs can pass it by chance.
        slack = 1.03 if title == "SGD: one step's descent" else 1
        assert 0.1 < np.divide(measured, bound).max() <= slack, title
    assert {path.name for path in folder.glob("*.png")} == {
        "convergence-theorems.png",
        "convergence-effects.png",
    }


def test_the_noise_floor_matches_its_closed_form(saved):
    data = effects.NOISY.data
    curvatures, variances = data["weights"][0, 0], data["tilt"].var(0)
    for rate, measured, bound in saved["effects"]["floor"]:
        exact = np.sum(rate * variances / (2 * (2 - rate * curvatures)))
        assert measured == pytest.approx(exact, rel=0.1) and measured < bound


def test_nesterov_squares_the_rate(saved):
    for rule, power in {"sgd": 1, "nesterov": 2}.items():
        rate = theory.classify_rate(saved["effects"]["paths"][rule][1:])
        assert rate == ("sublinear", pytest.approx(power, rel=0.1))


def test_plans_are_met(saved):
    for _, measured, certified in saved["effects"]["condition"] + saved["effects"]["batch"]:
        assert certified / 4 < measured <= certified


def test_runs_diverge_near_the_predicted_rate(saved):
    (row,) = saved["stability"]["divergence"]
    assert 1 <= row["measured"] / row["predicted"] < 1.4


def test_suggest_beats_the_grid_on_a_convex_loss(saved):
    (row,) = saved["suggest"]["rows"]
    assert 0 < row["suggest"] < min(row["grid"])


def test_suggest_rivals_the_grid_on_a_net_for_half_its_steps(saved):
    (row,) = saved["nets"]["rows"]
    (run,) = row["runs"]
    assert run["loss"] < 1.1 * min(run["constant"]) and run["cost"] <= 0.5
