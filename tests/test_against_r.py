"""Against what R computed on simulated counts. reference/make.R has the calls."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from numpy.testing import assert_allclose, assert_array_equal
from support import dense, layer, means

import scpearson as scp


def table(name, **keywords):
    return pd.read_csv(Path(__file__).parent / "reference" / f"{name}.csv.gz", **keywords)


@pytest.fixture
def adata():
    counts, cells = table("counts"), table("cells").rename(index=str)
    return AnnData(counts.to_numpy(float), cells, pd.DataFrame(index=counts.columns))


@pytest.mark.parametrize("method", ["sct_v1", "sct_v2"])
def test_sctransform(adata, method):
    r = table(method, index_col="gene")
    scp.pp.fit_nb(adata, method=method)
    scp.pp.corrected_counts(adata)
    modelled = (adata.var["nb_status"] == "ok").to_numpy()
    ours = adata.var[modelled]
    assert ours.index.tolist() == r.index.tolist()

    assert_allclose(ours["nb_phi_raw"], 1 / r["step1_theta"], rtol=1e-3, atol=1e-5)
    assert_allclose(ours["nb_phi"], 1 / r["theta"], rtol=1e-3)
    log_depth = np.log10(adata.X.sum(axis=1))
    mu = np.exp(r["intercept"].to_numpy() + np.outer(log_depth, r["slope_log10"]))
    assert_allclose(means(adata)[:, modelled], mu, rtol=1e-3)

    residuals = layer(adata)[:, modelled]
    assert_allclose(residuals[0], r["first_residual"], atol=1e-3)
    assert_allclose(residuals.mean(axis=0), r["residual_mean"], atol=1e-3)
    assert_allclose(residuals.var(axis=0, ddof=1), r["residual_variance"], rtol=1e-3)
    corrected = dense(adata.layers["corrected_counts"])[:, modelled]
    assert_allclose(corrected.sum(axis=0), r["corrected_total"], atol=1)


@pytest.mark.parametrize(
    ("name", "design"),
    [("intercept", "~ 1"), ("factor", "~ group"), ("covariate", "~ group + age")],
)
def test_glmgampoi(adata, name, design):
    r = table("glm", index_col="design").loc[name]
    scp.pp.fit_nb(adata, method="glm", design=design, dispersion="gene")
    scp.pp.pearson_residuals(adata, out="var.r")
    genes = adata.var_names.get_indexer(r["gene"])
    ours, mu = adata.var.iloc[genes], means(adata)[:, genes]
    assert_allclose(ours["nb_phi"], r["phi"], rtol=1e-4, atol=1e-5)
    assert_allclose(mu[0], r["first_mean"], rtol=1e-4)
    assert_allclose(mu.sum(axis=0), r["total_mean"], rtol=1e-4)
    assert_allclose(ours["r_variance"] * ours["r_df"], r["pearson_ss"], rtol=1e-4)


@pytest.mark.parametrize("case", ["complete", "missing", "weighted"])
def test_limma(adata, case):
    r = table("limma", index_col="case").loc[case]
    adata = adata[:12, r["gene"].to_numpy()].copy()
    adata.X = np.log1p(adata.X)
    sample, gene = np.indices(adata.shape)
    if case != "complete":
        adata.X[(7 * gene + 3 * sample) % 11 == 0] = np.nan
    weights = (gene + sample) % 4 / 2 if case == "weighted" else None
    ours = scp.tl.residual_variance(
        adata, design="~ group + age", weights=weights, moderate=True, out=True
    )
    assert_array_equal(ours["lm_df"], r["df"])
    assert_allclose(ours["lm_variance"], r["variance"], rtol=1e-8)
    assert_allclose(ours["lm_moderated_variance"], r["moderated_variance"], rtol=1e-6)
