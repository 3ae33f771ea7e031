"""Var = αμ + φμ², for counts that were amplified."""

import numpy as np
import pytest
from support import analytic_means, assert_pca, assert_residuals, dense, layer, real, refused, wrap

import scpearson as scp


def amplified(y, mu, phi, amplification, clip=np.inf):
    with np.errstate(invalid="ignore"):
        return np.nan_to_num((y - mu) / np.sqrt(amplification * mu + phi * mu**2)).clip(-clip, clip)


@pytest.fixture
def reads():
    molecules = scp.datasets.simulate(3000, 200, n_groups=3, depth=100, depth_spread=0.2, rng=0)
    return wrap(dense(molecules.X) * 20, batch=np.arange(3000) % 2)


def test_every_step_uses_it(reads):
    y = dense(reads.X)
    scp.pp.recipe(reads, amplification=20, theta=10, clip=8, n_comps=3, denoise=False)
    expected = amplified(y, analytic_means(y), 0.1, 20, 8)
    assert_residuals(layer(reads, clip=8), expected)
    np.testing.assert_allclose(reads.var["residual_variances"], expected.var(axis=0), rtol=1e-7)
    assert_pca(reads.obsm["X_pca"], reads.uns["pca"]["variance"], expected)
    assert_residuals(scp.tl.project(reads, reads, out=True), reads.obsm["X_pca"], 1e-4)


@pytest.mark.parametrize("kind", ["pearson", "deviance"])
def test_reads_have_the_residuals_of_their_molecules(reads, kind):
    molecules = wrap(reads.X / 20, batch=reads.obs["batch"])
    results = []
    for each, amplification in ((reads, 20), (molecules, None)):
        scp.pp.fit_nb(each, amplification=amplification)
        table = scp.pp.highly_variable_genes(each, batch="batch", out=True)
        results.append([scp.get.residuals(each, kind=kind), table["residual_variances"]])
    for ours, theirs in zip(*results, strict=True):
        assert_residuals(ours, theirs, 1e-6)


def test_supplied_means(reads):
    mu = analytic_means(reads.X)
    scp.pp.pearson_residuals(reads, mean=mu, phi=0.1, amplification=20, rank=1)
    assert_residuals(layer(reads), amplified(reads.X, mu, 0.1, 20))


def test_refusals(reads):
    with refused(reads, "does not use `amplification`; 'analytic' does"):
        scp.pp.fit_nb(reads, method="glm", amplification=2)
    with refused(reads, r"`amplification` must be a number in \[1"):
        scp.pp.recipe(reads, amplification=0.5)


def test_the_default_model_says_so_once(reads):
    with pytest.warns(UserWarning, match="look like read counts.*amplification=50") as caught:
        scp.pp.recipe(reads, batch="batch")
    assert [warning.filename for warning in caught] == [__file__]
    scp.pp.fit_nb(reads, amplification=1)


@pytest.mark.parametrize("name", ["smartseq2_ziegenhain", "deng_smartseq"])
def test_real_reads_are_recognised(name):
    with pytest.warns(UserWarning, match="look like read counts"):
        scp.pp.fit_nb(real(name))


@pytest.mark.parametrize("name", ["cellbench_5cl_celseq2", "merfish_poa", "control_svensson_ercc"])
def test_real_molecules_are_not(name):
    scp.pp.fit_nb(adata := real(name))
    assert adata.uns["nb"]["amplification"] == 1
