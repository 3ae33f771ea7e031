"""Models whose batches differ in protocol, and rates from chosen cells."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import sparse
from support import (
    ZERO_GENE,
    analytic_means,
    assert_residuals,
    dense,
    layer,
    means,
    pearson,
    refused,
    reloaded,
)

import scpearson as scp


@pytest.fixture
def two_protocols():
    adata = scp.datasets.simulate(600, 400, phi=0.01, depth=800, rng=0)
    adata.obs["kit"] = np.resize(["droplet", "plate"], 600)
    adata.obs["alpha"] = np.resize([1, 50], 600)
    adata.X = sparse.csr_matrix(dense(adata.X) * adata.obs[["alpha"]].to_numpy())
    return adata


@pytest.mark.parametrize(
    ("keywords", "rank"),
    [
        ({"amplification": "alpha"}, 1),
        ({"amplification": "alpha", "split_by": "kit"}, 2),
        ({"amplification": {"plate": 50, "droplet": 1}, "split_by": "kit"}, 2),
    ],
)
def test_each_batch_has_its_amplification(two_protocols, tmp_path, keywords, rank):
    scp.pp.fit_nb(two_protocols, clip=np.inf, **keywords)
    adata, alpha = reloaded(two_protocols, tmp_path / "a.h5ad"), two_protocols.obs[["alpha"]].values
    result = scp.pp.pearson_residuals(adata, dtype="float64", out=True)
    assert_residuals(result.residuals, pearson(dense(adata.X) / alpha, means(adata) / alpha, 0.01))
    assert result.df.max() == adata.n_obs - rank
    scp.tl.check_fit(adata, by="kit")
    np.testing.assert_allclose(
        adata.uns["fit_check"]["by_group"]["residual_variance"], 1, atol=0.05
    )
    for kind, rng in (("quantile", 0), ("deviance", None)):
        spread = scp.get.residuals(adata, kind=kind, rng=rng).pow(2).mean(axis=1)
        assert spread[::2].mean() == pytest.approx(spread[1::2].mean(), rel=0.05)
    totals = dense(scp.pp.corrected_counts(adata, out=True)).var(axis=1)
    assert totals[::2].mean() == pytest.approx(totals[1::2].mean(), rel=0.05)
    assert "1 or 50" in scp.pl.gene_fit(adata, "gene_3").get_title().replace("\n", " ")
    plt.close("all")


def test_reads_are_named_by_their_batch(two_protocols):
    with pytest.warns(UserWarning, match="read counts.* in 'plate' are 1"):
        scp.pp.recipe(two_protocols, batch="kit")
    scp.pp.recipe(two_protocols, batch="kit", amplification={"droplet": 1, "plate": 50})
    assert two_protocols.uns["pca"]["n_signal"] == 0


def test_amplifications_that_do_not_follow_the_batches(two_protocols):
    with refused(two_protocols, "a number for each.*'droplet', 'plate'"):
        scp.pp.recipe(two_protocols, batch="kit", amplification={"plate": 50})
    with refused(two_protocols, "differs within batch"):
        scp.pp.fit_nb(two_protocols, split_by=np.arange(600) < 300, amplification="alpha")


def test_rates_come_from_the_chosen_cells_of_each_split(adata):
    y, is_control = dense(adata.X), (adata.obs["group"] == "group_0").to_numpy()
    y[is_control, 9] = 0
    adata.X, adata.obs["control"] = y, is_control
    scp.pp.fit_nb(adata, fit_on="control", split_by="batch", clip=np.inf)
    for cells in adata.obs.groupby("batch", observed=True).indices.values():
        totals = y[cells][is_control[cells]].sum(axis=0)
        expected = np.outer(y[cells].sum(axis=1), totals / totals.sum())
        np.testing.assert_allclose(means(adata)[cells][:, totals > 0], expected[:, totals > 0])
    assert layer(adata)[~is_control, 9].max() > 5
    assert not means(adata)[:, ZERO_GENE].any()
    scp.pp.fit_nb(adata, fit_on=np.ones(adata.n_obs, bool))
    np.testing.assert_allclose(means(adata), analytic_means(y))


def test_fit_on_is_checked(adata):
    with refused(adata, "no cell with counts in 'b'"):
        scp.pp.fit_nb(adata, fit_on=adata.obs["batch"] == "a", split_by="batch")
    with refused(adata, "True for each cell", TypeError):
        scp.pp.fit_nb(adata, fit_on="group")
    with refused(adata, "does not use `fit_on`"):
        scp.pp.fit_nb(adata, method="glm", fit_on=adata.obs["batch"] == "a")
