import numpy as np
import pytest

from experiments import additive, function_network


@pytest.mark.slow
def test_the_additive_model_finds_the_support_and_cvxpys_fit(optimised):
    X, y = additive.synthetic(500)
    B, y = additive.basis(X.to_numpy()), (y - y.mean()) / y.std()
    ours, theirs = (additive.sizes(B, f(B, y, 0.3)) for f in (additive.fit, additive.exact))
    np.testing.assert_allclose(ours, theirs, atol=0.015)
    assert np.flatnonzero(ours > 0.02).tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_the_acquisition_is_maximised_better_than_by_random_search():
    rng = np.random.default_rng(0)
    draws = function_network.posterior(rng.random((12, 4)))
    points = np.vstack([function_network.propose(draws, rng), rng.random((199, 4))])
    found = function_network.bounds(draws, points)
    assert found[0] > found[1:].max()
