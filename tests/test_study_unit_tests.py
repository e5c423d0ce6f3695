import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import sgdx
from experiments import results
from experiments.__main__ import main
from experiments.studies import unit_tests
from experiments.studies.unit_tests import scoring, shapes, suite


def heights(name, x):
    tables = np.broadcast_to(shapes.SHAPES[name], (len(x), *shapes.SHAPES[name].shape))
    return np.asarray(shapes.heights(tables, x))


def test_shapes_are_continuous_and_match_their_formulas():
    x = np.linspace(-1, 4, 5001, dtype=np.float32)
    for name in shapes.SHAPES:
        assert np.abs(np.diff(heights(name, x))).max() < 0.011, name
    for name, formula in {
        "abs": np.abs(x - 1) - 1,
        "quadratic bowl": (x - 1) ** 2 / 2 - 0.5,
        "Gaussian bowl": np.exp(-2) - np.exp(-((x - 2) ** 2) / 2),
        "Laplace bowl": np.exp(-1) - np.exp(-np.abs(x - 1)),
    }.items():
        assert_allclose(heights(name, x), formula, atol=1e-5)


def test_progress_matches_closed_forms():
    rates, tests = scoring.SGD_RATES, suite.labels(1)
    progress = scoring.progress(sgdx.sgd, rates, 1)
    line = progress[:, tests.index((1, "steep", "none", "line"))]
    assert_allclose(line, suite.STEPS * rates * 1e6, rtol=1e-4)
    bowl = progress[:, tests.index((1, "normal", "none", "quadratic bowl"))]
    assert_allclose(bowl, (1 - (1 - rates) ** (2 * suite.STEPS)) / 2, rtol=1e-4)
    assert np.isnan(progress[-1, tests.index((1, "steep", "none", "quadratic bowl"))])


def test_grades():
    grades = unit_tests.grade(np.array([np.nan, -0.5, 0.1, 0.3, 2, 2.1]))
    names = ["diverged", "poor", "poor", "fair", "good", "excellent"]
    assert [unit_tests.GRADES[index] for index in grades] == names


def test_a_quick_run_scores_optimizers_from_elsewhere(tmp_path):
    main(["unit-tests", "--quick", "--optimizer", "optax.sgd", "--out", str(tmp_path)])
    saved = results.load(tmp_path / "unit-tests-quick/results.json")
    scores = np.array(saved["scores"]["optax.sgd"])
    # Rate 1 is in the reference's grid, so it scores 1 where it is the best, and never more.
    assert np.nanmax(scores[unit_tests.RATES.index(1)]) == pytest.approx(1, rel=0.02)
    assert (tmp_path / "unit-tests-quick/unit-tests.png").exists()
    ascent = unit_tests.grade(unit_tests.score(optax.scale, [0.1], dimensions=[2]))
    assert np.mean(ascent <= unit_tests.GRADES.index("poor")) > 0.8


def test_an_unknown_optimizer_is_explained(capsys):
    with pytest.raises(SystemExit):
        main(["unit-tests", "--optimizer", "optax.no_such_rule"])
    assert "cannot import optax.no_such_rule" in capsys.readouterr().err
