import json
import math

import jax
import numpy as np
import pytest

import sgdx
from experiments import data
from experiments.__main__ import main
from experiments.studies.race import courses, search


def made_up_loss(run):
    """Least at a rate of 0.04 and β₁ of 0.8, and SOAP's steps count for 3.5 of AdamW's."""
    work = run.steps * (3.5 if run.rule == "soap" else 1)
    penalty = abs(run.settings.get("b1", 0.8) - 0.8) + abs(math.log2(run.rate / 0.04))
    return 1 / work + penalty


def test_the_search_tunes_adamw_and_finds_the_shortest_run_that_matches_it():
    adamw = search.tune_adamw(made_up_loss, 1200)
    assert (adamw.rate, adamw.settings["b1"]) == (0.04, 0.8)
    target = made_up_loss(adamw)
    runs = search.climb(made_up_loss, search.Run("soap", {}, 0.01, 600), 1200, target)
    found = [(run["steps"], run["rate"], search.reaches(run, target)) for run in runs]
    assert found == [(300, 0.04, False), (400, 0.04, True), (600, 0.04, True)]


@pytest.mark.usefixtures("quick_compilation")
def test_a_quick_race_learns_and_reports(tmp_path, capsys):
    main(["race", "--quick", "--out", str(tmp_path)])
    (result,) = json.loads((tmp_path / "race-quick" / "results.json").read_text()).values()
    assert max(result["rules"]["muon"]["finish"]["losses"]) < 0.9 * np.log(10)
    assert (tmp_path / "race-quick" / "race.png").read_bytes().startswith(b"\x89PNG")
    assert "| Muon" in capsys.readouterr().out


def test_the_plan_reads_each_course():
    text, digits = np.zeros(99, np.uint8), data.mnist_stand_in()
    counts = []
    for course in courses.language_model(text, text), courses.autoencoder(*digits):
        params = jax.eval_shape(course.init, jax.random.key(0))
        batch = jax.tree.map(lambda x: x[:2], course.train)
        assert jax.eval_shape(course.loss, params, batch).shape == ()
        counts.append(sum(entry.treatment != "adamw" for entry in sgdx.plan(params).values()))
    assert counts == [12, 5]
