import json
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgdx
from experiments import models, tuning
from experiments.__main__ import main, study_names
from experiments.studies import imdb

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket, "socket", None)


# For each study, a result that is below 0.9 of its first value only if training works.
LEARNING = {
    "digits": lambda r: r["histories"]["adam"]["loss"],
    "adadelta-tables": lambda r: r["adadelta"]["errors"][0],
    "logistic-mnist": lambda r: [np.log(10), r["adam"]["runs"]["val_loss"][0][-1]],
    "imdb": lambda r: r["adam"]["runs"]["loss"][0],
    "deep-net": lambda r: [np.log(10), min(r["small net"]["adagrad"]["scores"])],
    "trainers": lambda r: [90, np.mean(r["adagrad"]["test_error"])],
    "batch-size": lambda r: r["batch of 100"]["runs"]["val_loss"][0],
}


@pytest.mark.parametrize("name", LEARNING)
def test_a_quick_run_learns_and_reports(name, tmp_path, capsys):
    main([name, "--quick", "--out", str(tmp_path)])
    folder = tmp_path / f"{name}-quick"
    first, *_, last = LEARNING[name](json.loads((folder / "results.json").read_text()))
    assert last < 0.9 * first
    assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert "| ---" in capsys.readouterr().out


def test_the_width_study_compares_three_runs(tmp_path):
    main(["width", "--quick", "--out", str(tmp_path)])
    found = json.loads((tmp_path / "width-quick" / "results.json").read_text())["adamw"]
    assert found["best plain"] <= found["as it is"] != found["with multipliers"]


def test_the_listing_has_every_study(capsys):
    main(["--list"])
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert listed == study_names()
    assert set(LEARNING) <= set(listed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonsense"], "choose from adadelta-tables"),
        (["imdb", "--replot"], "without --replot first"),
        (["--data", "no-such-folder"], "there is no train-images"),
    ],
)
def test_a_bad_command_is_explained(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit) as caught:
        main([*arguments, "--out", str(tmp_path)])
    assert message in capsys.readouterr().err + str(caught.value)


def test_the_search_widens_until_the_best_rate_is_inside():
    def loss(w, _):  # one step at rate 1 solves it
        return (w - 1) ** 2 / 2

    def metrics(w, _):
        return {"error": abs(w - 1)}

    problem = tuning.Problem(loss, lambda _: 0.0, None, None, metrics, "loss", {"epochs": 2})
    tuned = tuning.tune(problem, sgdx.sgd, guess=0.1, width=3)
    assert tuned["rate"] == pytest.approx(1)
    assert tuned["rates"][-1] == pytest.approx(10**0.5)


def test_patches_make_a_convolution():
    layer = models.conv_net(jax.random.key(0))[1]
    images = np.random.default_rng(0).normal(size=(2, 12, 12, 8)).astype(np.float32)
    expected = jax.lax.conv_general_dilated(
        images, layer["w"], (2, 2), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    np.testing.assert_allclose(jax.jit(models.logits)([layer], images), expected, atol=1e-5)


def test_word_dropout_is_unbiased_and_padding_counts_for_nothing():
    layer = {"w": jnp.array([100.0, 1.0, 2.0]), "b": jnp.array(0.5)}
    ids = np.tile([1, 2, 0], (4000, 1))
    assert imdb.logits(layer, ids)[0] == 3.5
    assert float(imdb.logits(layer, ids, jax.random.key(0)).mean()) == pytest.approx(3.5, abs=0.1)
