import numpy as np
from numpy.testing import assert_allclose
from PIL import Image

from experiments import results
from experiments.__main__ import main
from experiments.studies import surfaces


def test_a_quick_run_draws_the_true_paths(tmp_path):
    main(["surfaces", "--quick", "--out", str(tmp_path)])
    saved = results.load(tmp_path / "surfaces-quick/results.json")["surfaces"]
    for name, curvatures in {"Saddle": [2, -2], "Ravine": [0.02, 2]}.items():
        rate, path = saved[name]["sgd"].values()
        shrinkage = (1 - rate * np.array(curvatures)) ** np.arange(len(path))[:, None]
        assert_allclose(path, surfaces.SURFACES[name].start * shrinkage, rtol=1e-3, atol=1e-12)
    assert_allclose(saved["Beale"]["momentum"]["path"][-1], [3, 0.5], atol=0.05)
    with Image.open(tmp_path / "surfaces-quick/surfaces.gif") as gif:
        assert gif.n_frames == 2


def test_arrival_counts_from_the_last_return_and_overshoot_is_a_share_of_the_way():
    path = np.array([[-9, 1], [0, 0], [1.8, -0.2], [0, 0], [0, 0]])
    assert surfaces.summarise(surfaces.SURFACES["Ravine"], path) == ["3", "20%", "4%"]
