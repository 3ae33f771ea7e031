"""On random shapes, containers and options, a call is right, or is refused and changes nothing."""

import os
import traceback
from pathlib import Path

import dask.array
import numpy as np
import pytest
from scipy import sparse
from support import (
    METHODS,
    analytic_means,
    assert_residuals,
    assert_same_anndata,
    dense,
    means,
    pearson,
    stored_formula,
    wrap,
)

import scpearson as scp

# 470 has a separated gene, whose means must not underflow to 0.
SEEDS = sorted({*range(int(os.environ.get("SCPEARSON_SEEDS", 100))), 470})
pytestmark = pytest.mark.filterwarnings("ignore:(The fit of|The design is saturated|As in Seurat)")


class Draw:
    """Random counts in a random container, with covariates."""

    def __init__(self, seed, monkeypatch):
        self.rng = rng = np.random.default_rng(seed)
        monkeypatch.setattr(scp.settings, "block_bytes", self.one(3000, 50_000, 2**23))
        n, width = self.one(1, 2, 3, 8, 40, 130, 130), self.one(1, 2, 9, 40, 70, 70)
        mu = np.outer(rng.lognormal(0, self.one(0, 0.4, 2), n), rng.lognormal(0, 1.5, width))
        mu *= self.one(0.05, 1, 1, 1000) * rng.gamma(3, 1 / 3, mu.shape)
        dtype = self.one("uint8", "int32", "int64", "float32", "float64")
        self.y = np.minimum(rng.poisson(mu), 255 if dtype == "uint8" else 10**7).astype(float)
        self.y[rng.random(n) < 0.05] = self.y[:, rng.random(width) < 0.05] = 0
        container = self.one(
            np.asarray,
            np.asfortranarray,
            sparse.csr_matrix,
            sparse.csc_array,
            lambda values: dask.array.from_array(values, (n // 2 + 1, width // 2 + 1)),
        )
        self.adata = wrap(
            container(self.y.astype(dtype)),
            group=rng.choice(list("abc"), n),
            batch=rng.choice(["1", "10"], n),
            x=rng.normal(size=n),
            area=rng.uniform(1, 50, n),
        )

    def one(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def design(self):
        """A formula, and columns that span the same space."""
        obs = self.adata.obs
        group, batch = (obs[name].to_numpy(str)[:, None] for name in ("group", "batch"))
        group, batch, x = group == list("abc"), batch == ["1", "10"], obs[["x"]].to_numpy()
        formula, *columns = self.one(
            ("~ 1", np.ones_like(x)),
            ("~ group", group),
            ("~ group + batch", group, batch),
            ("~ batch + x + I(2 * x)", batch, x),
            ("~ group * x", group, group * x),
        )
        return formula, np.hstack(columns).astype(float)

    def succeeds(self, function, **keywords):
        before = self.adata.copy()
        try:
            function(self.adata, n_jobs=self.one(1, 2, 3), **keywords)
        except ValueError as error:
            origin = traceback.extract_tb(error.__traceback__)[-1]
            if Path(scp.__file__).parent not in Path(origin.filename).parents:
                raise
            if not origin.line.startswith("raise"):
                raise
            assert_same_anndata(self.adata, before)
            return False
        return True


@pytest.fixture(params=SEEDS)
def draw(request, monkeypatch):
    return Draw(request.param, monkeypatch)


def rank(matrix):
    return np.linalg.matrix_rank(matrix) if matrix.size else 0


def assert_variance(adata, residuals, freedom):
    np.testing.assert_array_equal(adata.var["pearson_residuals_df"], freedom)
    expected = (residuals**2).sum(axis=0) / np.where(freedom > 0, freedom, np.nan)
    np.testing.assert_allclose(adata.var["pearson_residuals_variance"], expected, 1e-5, 1e-9)


def test_fitted_models(draw):
    adata, y, one = draw.adata, draw.y, draw.one
    fit = {
        "method": one(*METHODS),
        "split_by": one(None, None, "batch"),
        "size_factors": one(None, "area"),
        "clip": one(None, 1.5, np.inf),
        "variance_floor": one(None, 0.3),
    }
    columns = np.ones((len(y), 1))
    if fit["method"] == "glm":
        fit["design"], columns = draw.design()
        fit |= one({}, {"dispersion": "common"}, {"phi": 0}, {"theta": 2})
    if not draw.succeeds(scp.pp.fit_nb, **fit):
        return
    size, mu, expected = adata.obs["nb_size_factor"].to_numpy(), means(adata), stored_formula(adata)
    assert not y[mu == 0].any()
    split = adata.obs["batch"].to_numpy() if fit["split_by"] else np.zeros(len(y))
    freedom = np.zeros(y.shape[1])
    for cells in (split == each for each in set(split[size > 0])):
        if fit["method"] == "analytic":
            np.testing.assert_allclose(mu[cells], analytic_means(y[cells], size[cells]), 1e-12)
        for gene, seen in enumerate((mu > 0).T & cells):
            spent = 2 if fit["method"] == "sct_v1" else rank(columns[seen])
            freedom[gene] += max(seen.sum() - spent, 0)

    dtype, tolerance = one(("float32", 1e-4), ("float64", 1e-10))
    assert draw.succeeds(scp.pp.pearson_residuals, dtype=dtype, lazy=one(None, True, False))
    assert_residuals(adata.layers["pearson_residuals"], expected, tolerance)
    assert_variance(adata, expected, freedom)

    assert draw.succeeds(scp.pp.highly_variable_genes, n_top_genes=one(1, 5, 2000))
    expected = expected[size > 0]
    np.testing.assert_allclose(adata.var["residual_variances"], expected.var(axis=0), 1e-5, 1e-9)
    if draw.succeeds(scp.pp.pca, n_comps=one(1, 3, 50)):
        chosen = expected[:, adata.var["highly_variable"]]
        chosen -= chosen.mean(axis=0)
        values = np.linalg.svd(chosen, compute_uv=False) ** 2 / (len(chosen) - 1)
        variance = adata.uns["pca"]["variance"]
        np.testing.assert_allclose(variance, values[: len(variance)], 1e-4, 1e-9 * (1 + values[0]))
        scores = expected @ adata.varm["PCs"]
        scores -= scores.mean(axis=0)
        assert_residuals(adata.obsm["X_pca"][size > 0], scores, 1e-4 * (1 + np.sqrt(values[0])))


def test_supplied_models(draw):
    adata, y, rng = draw.adata, draw.y, draw.rng
    mu = rng.gamma(2, 1, y.shape) * (y + (rng.random(y.shape) < 0.8))
    phi = rng.gamma(1, 1, draw.one((), y.shape[1], y.shape)) * draw.one(0, 1, 1)
    (formula, columns), clip = draw.design(), draw.one(np.inf, 1)
    mean = draw.one(np.asarray, sparse.csr_array, sparse.csc_matrix)(mu)
    options = {"mean": mean, "phi": phi, "design": formula, "clip": clip, "dtype": "float64"}
    if draw.succeeds(scp.pp.pearson_residuals, **options):
        expected = pearson(y, mu, phi, clip)
        assert_residuals(adata.layers["pearson_residuals"], expected)
        freedom = np.array([seen.sum() - rank(columns[seen]) for seen in (mu > 0).T])
        assert_variance(adata, expected, freedom)


def test_linear_models(draw):
    adata, rng = draw.adata, draw.rng
    formula, columns = draw.design()
    weights = draw.one(None, rng.integers(3, size=adata.n_obs), rng.integers(3, size=adata.shape))
    if draw.one(True, False):
        adata.X = np.where(rng.random(adata.shape) < 0.2, np.nan, np.log1p(draw.y))
    if not draw.succeeds(scp.tl.residual_variance, design=formula, weights=weights):
        return
    roots = np.sqrt(np.ones(adata.shape[::-1]) * (1 if weights is None else weights.T))
    for gene, (y, root) in enumerate(zip(dense(adata.X).T, roots, strict=True)):
        seen = (root > 0) & ~np.isnan(y)
        x, y = columns[seen] * root[seen, None], (y * root)[seen]
        rss = ((y - x @ np.linalg.lstsq(x, y)[0]) ** 2).sum()
        assert adata.var["lm_df"].iloc[gene] == len(y) - rank(x)
        assert adata.var["lm_rss"].iloc[gene] == pytest.approx(rss, 1e-7, 1e-14 * (y @ y))


def test_recipes(draw):
    adata, one = draw.adata, draw.one
    options = {
        "flavor": one("recommended", "scanpy", "seurat"),
        "batch": one(None, "batch"),
        "size_factors": one(None, None, "area"),
        "n_top_genes": one(None, 1, 6),
        "regress_out": one(None, None, "x", "~ group"),
    }
    if draw.succeeds(scp.pp.recipe, **options):
        scores = adata.obsm["X_pca"][adata.obs["nb_size_factor"] > 0].astype(float)
        variance = adata.uns["pca"]["variance"]
        covariance = scores.T @ scores / (len(scores) - 1)
        np.testing.assert_allclose(covariance, np.diag(variance), atol=1e-4 * variance[0] + 1e-9)
