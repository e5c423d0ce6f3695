import json
import math

import jax
import numpy as np
import pytest

import sgdx
from experiments import data
from experiments.__main__ import main
from experiments.studies.race import courses, search

BEST = {"b1": 0.95, "b2": 0.9, "weight_decay": 0.0}


def made_up_loss(run):
    """Least at `BEST` and a rate of 0.04, or √2 times that for AdamW. SOAP's steps count 3.5."""
    work, rate = (3.5 * run.steps, 0.04) if run.rule == "soap" else (run.steps, 0.04 * 2**0.5)
    penalty = sum(abs(x - BEST[name]) for name, x in run.settings.items())
    penalty += abs(math.log2(run.rate / rate))
    return 1 / work + penalty


def test_the_search_tunes_adamw_and_finds_the_shortest_run_that_matches_it():
    adamw = search.tune_adamw(made_up_loss, 1200)
    assert (adamw.rate, adamw.settings) == (pytest.approx(0.04 * 2**0.5), BEST)
    target = made_up_loss(adamw)
    runs = search.climb(made_up_loss, search.Run("soap", {}, 0.01, 600), 1200, target)
    found = [(run["steps"], run["rate"], search.reaches(run, target)) for run in runs]
    assert found == [(300, 0.04, False), *((steps, 0.04, True) for steps in (400, 480, 600))]


@pytest.mark.usefixtures("quick_compilation")
def test_a_quick_race_learns_and_reports(tmp_path, capsys):
    main(["race", "--quick", "--out", str(tmp_path)])
    (result,) = json.loads((tmp_path / "race-quick" / "results.json").read_text()).values()
    assert max(result["rules"]["muon"]["finish"]["losses"]) < 0.9 * np.log(10)
    assert (tmp_path / "race-quick" / "race.png").read_bytes().startswith(b"\x89PNG")
    assert "| Muon" in capsys.readouterr().out


def test_the_plan_reads_each_course():
    text, digits = np.zeros(99, np.uint8), data.mnist_stand_in()
    large, counts = courses.large_language_model(text, text), []
    for course in courses.language_model(text, text), courses.autoencoder(*digits), large:
        params = jax.eval_shape(course.init, jax.random.key(0))
        batch = jax.tree.map(lambda x: x[:2], course.train)
        assert jax.eval_shape(course.loss, params, batch).shape == ()
        counts.append(sum(entry.treatment != "adamw" for entry in sgdx.plan(params).values()))
    assert counts == [12, 5, 30]
    assert sum(w.size for w in jax.tree.leaves(params)) > 10**6
