"""The benchmark and the studies of precision and rows run, and compare like with like."""

import json

import chex
import jax
import numpy as np
import pytest

from experiments.__main__ import main as study
from experiments.benchmark import contenders, timing, workloads
from experiments.benchmark.__main__ import SECTIONS, main

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture(autouse=True)
def standard_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.parametrize("section", SECTIONS)
def test_a_section_reports_figures(section, tmp_path):
    main(["--quick", "--only", section, "--out", str(tmp_path / "out.json")])
    *_, row = json.loads((tmp_path / "out.json").read_text())[section]
    figures = [x for x in row.values() if isinstance(x, float)]
    assert len(figures) >= 2 and np.isfinite(figures).all()


@pytest.mark.parametrize("rule", ["sgd", "nesterov", "adadelta", "adam"])
def test_contenders_do_the_same_work(rule):
    grads, params = (workloads.arrays([(3, 4)], "float32", seed) for seed in (0, 1))
    moved = []
    for step, state in (contenders.ours(rule, params), contenders.theirs(rule, params)):
        moved.append(timing.Stepper(step, grads, state, params)()[1][0] - params[0])
    chex.assert_trees_all_close(*moved, atol=1e-8)


def quick_results(name, folder):
    study([name, "--quick", "--out", str(folder)])
    return json.loads((folder / f"{name}-quick" / "results.json").read_text())


def test_the_precision_study(tmp_path):
    losses = quick_results("precision", tmp_path)["adam"]["digits"]
    assert losses["bfloat16"] == pytest.approx(losses["float32"], rel=0.01)


def test_the_drift_study(tmp_path):
    assert np.allclose(list(quick_results("drift", tmp_path)["sgd"].values()), 1, atol=0.02)


def test_the_embedding_study(tmp_path):
    results = quick_results("embedding-rows", tmp_path)
    assert results["adam"]["error"] == pytest.approx(results["adam, dense"]["error"], abs=5)
