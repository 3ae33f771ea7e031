"""On random shapes, containers and options, a call is right, or is refused for a true reason and
changes nothing. Most calls must get as far as the numbers."""

import os
import re
from functools import partial
from inspect import signature

import dask.array
import numpy as np
import pandas as pd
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

N_SEEDS = int(os.environ.get("SCPEARSON_SEEDS", 100))
SEPARATED = 470  # Under a GLM this seed has a separated gene, whose means must not underflow to 0.
FLAVORS = "recommended", "scanpy", "seurat"
NO_CELLS_LEFT = "Centring and regression use up all"
pytestmark = pytest.mark.filterwarnings("ignore:(The fit of|The design is saturated|As in Seurat)")


class Draw:
    """Random counts in a random container, with covariates."""

    def __init__(self, seed, monkeypatch, smooths=False):
        """SCTransform `smooths` over genes, so most of its draws need many, with counts."""
        self.rng = rng = np.random.default_rng(seed)
        monkeypatch.setattr(scp.settings, "block_bytes", self.one(3000, 50_000, 2**23))
        n, width = self.one(1, 2, 3, 8, 40, 130, 130), self.one(1, 2, 9, 40, 70, 70)
        if ample := smooths and seed % 5:
            n, width = self.one(60, 130), self.one(70, 120)
        mu = np.outer(rng.lognormal(0, self.one(0, 0.4, 2), n), rng.lognormal(0, 1.5, width))
        mu *= self.one(2 if ample else 0.05, 1, 1, 1000) * rng.gamma(3, 1 / 3, mu.shape)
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

    def succeeds(self, function, reasons=(), **keywords):
        """`reasons` pairs each message that may refuse the call with whether it is true."""
        before = self.adata.copy()
        try:
            function(self.adata, n_jobs=self.one(1, 2, 3), **keywords)
        except ValueError as error:
            if not any(true and re.search(message, str(error)) for message, true in reasons):
                raise
            assert_same_anndata(self.adata, before)
            return False
        return True

    def size_factors(self, column):
        return self.adata.obs[column].to_numpy() if column else self.y.sum(axis=1)

    def splits(self, column, size):
        """The cells that take part, in each split that has any."""
        labels = self.adata.obs[column].to_numpy() if column else np.zeros(len(size))
        return [(labels == each) & (size > 0) for each in np.unique(labels[size > 0])]

    def reasons_not_to_fit(self, size, splits):
        overdispersed = [count_overdispersed(self.y[cells], size[cells]) for cells in splits]
        return [
            ("All the counts in X are zero", not self.y.any()),
            ("too few to learn from", min(overdispersed, default=0) < 10),
        ]


def assert_most_reach_the_numbers(check, seeds, monkeypatch, smooths=False):
    """`check` returns whether it compared numbers."""
    reached = []
    for seed in seeds:
        try:
            reached.append(check(Draw(seed, monkeypatch, smooths)))
        except Exception as error:
            error.add_note(f"With seed {seed}.")
            raise
    assert np.mean(reached) >= 0.6


def count_overdispersed(y, size):
    """Genes seen in 5 cells that clearly vary more than Poisson counts, with and without depth."""
    y = y[:, (y > 0).sum(axis=0) >= 5]
    dispersion = (pearson(y, analytic_means(y, size), 0) ** 2).mean(axis=0)
    return np.count_nonzero((dispersion > 2) & (y.var(axis=0) > 2 * y.mean(axis=0)))


def leaves_no_df(y, columns, splits):
    """Whether each gene's non-zero counts could be fitted exactly."""
    return all(seen.sum() == rank(columns[seen]) for cells in splits for seen in (y > 0).T & cells)


def rank(matrix):
    return np.linalg.matrix_rank(matrix) if matrix.size else 0


def assert_variance(adata, residuals, df_resid):
    np.testing.assert_array_equal(adata.var["pearson_residuals_df"], df_resid)
    expected = (residuals**2).sum(axis=0) / np.where(df_resid > 0, df_resid, np.nan)
    np.testing.assert_allclose(adata.var["pearson_residuals_variance"], expected, 1e-5, 1e-9)


def check_fitted_model(method, draw):
    adata, y, one = draw.adata, draw.y, draw.one
    fit = {
        "method": method,
        "split_by": one(None, None, "batch"),
        "size_factors": one(None, "area"),
        "clip": one(None, 1.5, np.inf),
        "variance_floor": one(None, 0.3),
    }
    columns = np.ones((len(y), 1))
    if method == "glm":
        fit["design"], columns = draw.design()
        fit |= one({}, {"dispersion": "common"}, {"phi": 0}, {"theta": 2})
    size = draw.size_factors(fit["size_factors"])
    splits = draw.splits(fit["split_by"], size)
    reasons = draw.reasons_not_to_fit(size, splits)
    if method == "glm" and not {"phi", "theta"} & set(fit):
        reasons.append(("leaves no gene any degrees of freedom", leaves_no_df(y, columns, splits)))
    if not draw.succeeds(scp.pp.fit_nb, reasons, **fit):
        return False
    np.testing.assert_array_equal(adata.obs["nb_size_factor"], size)
    mu, expected = means(adata), stored_formula(adata)
    assert not y[mu == 0].any()
    df_resid = np.zeros(y.shape[1])
    for cells in splits:
        if method == "analytic":
            np.testing.assert_allclose(mu[cells], analytic_means(y[cells], size[cells]), 1e-12)
        for gene, seen in enumerate((mu > 0).T & cells):
            spent = 2 if method == "sct_v1" else rank(columns[seen])
            df_resid[gene] += max(seen.sum() - spent, 0)

    dtype, tolerance = one(("float32", 1e-4), ("float64", 1e-10))
    assert draw.succeeds(scp.pp.pearson_residuals, dtype=dtype, lazy=one(None, True, False))
    assert_residuals(adata.layers["pearson_residuals"], expected, tolerance)
    assert_variance(adata, expected, df_resid)

    assert draw.succeeds(scp.pp.highly_variable_genes, n_top_genes=one(1, 5, 2000))
    expected = expected[size > 0]
    np.testing.assert_allclose(adata.var["residual_variances"], expected.var(axis=0), 1e-5, 1e-9)
    reasons = [(NO_CELLS_LEFT, len(expected) == 1), ("leaves no gene", not df_resid.any())]
    if embedded := draw.succeeds(scp.pp.pca, reasons, n_comps=one(1, 3, 50)):
        chosen = expected[:, adata.var["highly_variable"]]
        chosen -= chosen.mean(axis=0)
        values = np.linalg.svd(chosen, compute_uv=False) ** 2 / (len(chosen) - 1)
        variance = adata.uns["pca"]["variance"]
        np.testing.assert_allclose(variance, values[: len(variance)], 1e-4, 1e-9 * (1 + values[0]))
        scores = expected @ adata.varm["PCs"]
        scores -= scores.mean(axis=0)
        assert_residuals(adata.obsm["X_pca"][size > 0], scores, 1e-4 * (1 + np.sqrt(values[0])))
    return embedded


@pytest.mark.parametrize("method", METHODS)
def test_fitted_models(method, monkeypatch):
    seeds = range(METHODS.index(method), N_SEEDS, len(METHODS))
    check = partial(check_fitted_model, method)
    assert_most_reach_the_numbers(check, seeds, monkeypatch, smooths=method.startswith("sct"))


def test_separated_gene(monkeypatch):
    draw = Draw(SEPARATED, monkeypatch)
    draw.one(*METHODS)  # as when the seed was found
    assert check_fitted_model("glm", draw)
    assert "separated" in set(draw.adata.var["nb_status"])


def check_supplied_model(draw):
    adata, y, rng = draw.adata, draw.y, draw.rng
    mu = rng.gamma(2, 1, y.shape) * (y + (rng.random(y.shape) < 0.8))
    phi = rng.gamma(1, 1, draw.one((), y.shape[1], y.shape)) * draw.one(0, 1, 1)
    (formula, columns), clip = draw.design(), draw.one(np.inf, 1)
    mean = draw.one(np.asarray, sparse.csr_array, sparse.csc_matrix)(mu)
    options = {"mean": mean, "phi": phi, "design": formula, "clip": clip, "dtype": "float64"}
    if reached := draw.succeeds(scp.pp.pearson_residuals, **options):
        expected = pearson(y, mu, phi, clip)
        assert_residuals(adata.layers["pearson_residuals"], expected)
        df_resid = np.array([seen.sum() - rank(columns[seen]) for seen in (mu > 0).T])
        assert_variance(adata, expected, df_resid)
    return reached


@pytest.mark.filterwarnings("ignore:The supplied means are not on the scale")  # They are random.
def test_supplied_models(monkeypatch):
    assert_most_reach_the_numbers(check_supplied_model, range(N_SEEDS), monkeypatch)


def check_linear_model(draw):
    adata, rng = draw.adata, draw.rng
    formula, columns = draw.design()
    weights = draw.one(None, rng.integers(3, size=adata.n_obs), rng.integers(3, size=adata.shape))
    if draw.one(True, False):
        adata.X = np.where(rng.random(adata.shape) < 0.2, np.nan, np.log1p(draw.y))
    roots = np.sqrt(np.ones(adata.shape[::-1]) * (1 if weights is None else weights.T))
    reasons = [
        ("gives no cell any weight", not roots.any()),
        ("Every value in X is missing", np.isnan(dense(adata.X).T[roots > 0]).all()),
    ]
    if not draw.succeeds(scp.tl.residual_variance, reasons, design=formula, weights=weights):
        return False
    for gene, (y, root) in enumerate(zip(dense(adata.X).T, roots, strict=True)):
        seen = (root > 0) & ~np.isnan(y)
        x, y = columns[seen] * root[seen, None], (y * root)[seen]
        rss = ((y - x @ np.linalg.lstsq(x, y)[0]) ** 2).sum()
        assert adata.var["lm_df"].iloc[gene] == len(y) - rank(x)
        assert adata.var["lm_rss"].iloc[gene] == pytest.approx(rss, 1e-7, 1e-14 * (y @ y))
    return True


def test_linear_models(monkeypatch):
    assert_most_reach_the_numbers(check_linear_model, range(N_SEEDS), monkeypatch)


def check_recipe(flavor, draw):
    adata, y, one = draw.adata, draw.y, draw.one
    options = {
        "batch": one(None, "batch"),
        "size_factors": one(None, None, "area"),
        "n_top_genes": one(None, 1, 6),
        "regress_out": one(None, None, "x", "~ group"),
    }
    if "denoise" in signature(scp.pp.recipe).parameters:
        options["denoise"] = False  # It weighs the scores, which then have other variances.
    size = draw.size_factors(options["size_factors"])
    batches = draw.splits(options["batch"], size)
    regressors = {None: [], "x": ["x"], "~ group": ["group"]}[options["regress_out"]]
    columns = pd.get_dummies(adata.obs[regressors].assign(intercept=1)).to_numpy(float)
    centred = batches if flavor == "seurat" else [size > 0]
    spare = sum(cells.sum() - rank(columns[cells]) for cells in centred)
    # The scanpy flavor takes depth over the selected genes, so it loses the cells that lack them.
    may_lose = flavor == "scanpy" and options["n_top_genes"] and not options["size_factors"]
    in_every_batch = np.all([(y[cells] > 0).sum(axis=0) >= 5 for cells in batches], axis=0)
    n_patchy = np.count_nonzero(y.any(axis=0) & ~in_every_batch)
    n_selected = min(options["n_top_genes"] or np.inf, y.any(axis=0).sum())
    few_cells = may_lose and any(0 < seen.sum() == rank(columns[seen]) for seen in (y > 0).T)
    reasons = [
        *draw.reasons_not_to_fit(size, batches),
        (NO_CELLS_LEFT, spare == 0 or few_cells),
        ("chosen genes have no counts", flavor == "seurat" and n_patchy >= n_selected),
    ]
    if not draw.succeeds(scp.pp.recipe, reasons, flavor=flavor, **options):
        return False
    embedded = y[:, adata.var["highly_variable"]].any(axis=1) if may_lose else size > 0
    scores, variance = adata.obsm["X_pca"].astype(float), adata.uns["pca"]["variance"]
    assert not scores[~embedded].any()
    covariance = scores.T @ scores / (embedded.sum() - 1)
    np.testing.assert_allclose(covariance, np.diag(variance), atol=1e-4 * variance[0] + 1e-9)
    return True


@pytest.mark.parametrize("flavor", FLAVORS)
def test_recipes(flavor, monkeypatch):
    seeds = range(FLAVORS.index(flavor), N_SEEDS, len(FLAVORS))
    check = partial(check_recipe, flavor)
    assert_most_reach_the_numbers(check, seeds, monkeypatch, smooths=flavor == "seurat")
