"""Only a stated other type sets a feature apart, and then in every function."""

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support import dense

import scpearson as scp


@pytest.fixture
def genes():
    return scp.datasets.simulate(500, 300, phi=0.01, depth=600, rng=0)


@pytest.fixture
def with_antibodies(genes):
    counts = np.random.default_rng(0).negative_binomial(1, 0.005, (genes.n_obs, 30))
    types = ["Gene Expression"] * genes.n_vars + ["Antibody Capture"] * 30
    var = pd.DataFrame(
        {"feature_types": types}, [*genes.var_names, *map("ab_{}".format, range(30))]
    )
    return anndata.AnnData(np.hstack([dense(genes.X), counts]), obs=genes.obs.copy(), var=var)


@pytest.mark.parametrize("missing", [None, "nan", ""])
@pytest.mark.parametrize("n_missing", [100, 300])
def test_a_missing_type_is_a_gene(genes, with_antibodies, missing, n_missing):
    with_antibodies.var.iloc[:n_missing, 0] = missing
    for each in (genes, with_antibodies):
        scp.pp.recipe(each, n_top_genes=50, n_comps=3)
    np.testing.assert_allclose(with_antibodies.obsm["X_pca"], genes.obsm["X_pca"], atol=1e-4)


def test_peaks_are_all_analysed(genes):
    genes.var["feature_types"] = [None] * 20 + ["Peaks"] * 280
    scp.pp.fit_nb(genes)
    np.testing.assert_array_equal(genes.obs["nb_size_factor"], dense(genes.X).sum(axis=1))


def results(adata):
    scp.pp.fit_nb(adata)
    scp.tl.check_fit(adata)
    scp.tl.residual_variance(adata, moderate=True)
    axes = scp.pl.residual_variance(adata, n_labels=0), scp.pl.dispersion(adata)
    plt.close("all")
    return [
        adata.obs["fit_mean_square"],
        adata.uns["lm"]["prior_variance"],
        scp.pp.pca(adata, mask=None, n_comps=3, out=True).variance,
        *(ax.collections[0].get_offsets() for ax in axes),
    ]


def test_antibodies_change_no_summary_of_the_genes(genes, with_antibodies):
    for actual, expected in zip(results(with_antibodies), results(genes), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
    scp.tl.check_fit(with_antibodies, mask=with_antibodies.var_names[-30:])
    assert with_antibodies.obs["fit_mean_square"].median() > 10
