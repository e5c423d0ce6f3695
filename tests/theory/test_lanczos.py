import numpy as np
import pytest
from numpy.testing import assert_allclose

from sgdx.theory import lanczos

SPECTRA = {
    "one value": np.array([3.0]),
    "identity": np.full(50, 2.0),
    "ill conditioned": np.geomspace(1e-4, 1, 100),
    "dense": np.linspace(0.01, 1, 5000),
    "indefinite": np.linspace(-3, 1, 1000),
    "singular": np.r_[np.zeros(500), np.linspace(0.1, 1, 500)],
    "hidden outliers": np.r_[0.5, np.linspace(1, 1.001, 50_000), 1.2],
}


def solve(spectrum, iterations=200):
    spectrum = spectrum.astype(np.float32)
    start = np.random.default_rng(0).standard_normal(spectrum.size, np.float32)
    return lanczos.extreme_eigenpairs(lambda v: spectrum * v, start, iterations)


@pytest.mark.parametrize("name", SPECTRA)
def test_both_ends_of_a_spectrum(name):
    least, greatest = solve(SPECTRA[name])
    assert least.converged and greatest.converged
    assert_allclose([least.value, greatest.value], SPECTRA[name][[0, -1]], rtol=0.01)


@pytest.mark.parametrize("name", ["indefinite", "singular"])
def test_restarts_reach_the_same_answer_with_eight_vectors(name, monkeypatch):
    monkeypatch.setattr(lanczos, "_BASIS_BYTES", 0)
    test_both_ends_of_a_spectrum(name)


def test_too_few_iterations_are_reported():
    least, greatest = solve(SPECTRA["ill conditioned"], iterations=15)
    assert greatest.converged and not least.converged
    assert least.value > 1e-4


@pytest.mark.parametrize("name", ["identity", "dense", "indefinite"])
def test_spectral_weights_have_the_moments_of_the_spectrum(name):
    spectrum = SPECTRA[name]
    start = np.random.default_rng(0).standard_normal(spectrum.size)
    values, weights = lanczos.spectral_weights(lambda v: spectrum * v, start, 3)
    for power in range(6):
        assert_allclose(weights @ values**power, start**2 @ spectrum**power)
