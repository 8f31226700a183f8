import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from sklearn import metrics

import nasajax as nj

Y = np.arange(12) % 3 == 0
GRADES, QUERIES = np.array([0, 1, 3, 2] * 2 + [0] * 4), np.repeat(["b", "a", "none"], 4)
SHUFFLE = np.random.default_rng(0).permutation(12)


@jax.jit
def ours(scores):
    ndcg = nj.metrics.ndcg(scores[SHUFFLE], GRADES[SHUFFLE], QUERIES[SHUFFLE], 3)
    return nj.metrics.average_precision(scores, Y), nj.metrics.partial_auc(scores, Y, 0.3), ndcg


@hypothesis.given(st.lists(st.integers(0, 5), min_size=12, max_size=12))
def test_ranking_metrics_match_scikit_learn_with_ties(scores):
    scores = np.float32(scores)
    # scikit-learn rescales the partial area to run from 1/2, at chance, to 1.
    area = 0.045 + (2 * metrics.roc_auc_score(Y, scores, max_fpr=0.3) - 1) * (0.3 - 0.045)
    ndcg = metrics.ndcg_score(2 ** GRADES[:8].reshape(2, 4) - 1, scores[:8].reshape(2, 4), k=3)
    theirs = metrics.average_precision_score(Y, scores), area / 0.3, ndcg
    np.testing.assert_allclose(ours(scores), theirs, atol=1e-6)


def test_a_failed_run_has_no_rank():
    assert np.isnan(ours(np.full(12, np.nan, np.float32))).all()


def test_risks_have_their_closed_forms():
    assert nj.metrics.entropic_risk([5000, 0], 0.01) == pytest.approx(5000 - 0.01 * np.log(2), 1e-7)
    assert nj.metrics.worst_group([1, 9, 3, 4], ["a", "b", "a", "b"]) == 6.5
