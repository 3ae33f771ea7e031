"""Data for the tests, and slow, obvious formulas to check against."""

import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import scpearson as scp

SHARED = Path(os.environ.get("SCPEARSON_DATA", Path(__file__).parents[2] / "shared"))
EMPTY_CELL, ZERO_GENE = 7, 5
METHODS = "analytic", "glm", "sct_v2", "sct_v1"


def _shared(path):
    if not (SHARED / path).exists():
        pytest.skip(f"{path} is third-party data that is not here; see docs/contributing.md")
    return SHARED / path


def real(name):
    return anndata.read_h5ad(_shared(f"data/{name}.h5ad"))


def from_r(name):
    return pd.read_csv(_shared(f"reference/{name}.csv.gz"), index_col="gene")


@cache
def _example(n_cells, n_genes):
    adata = scp.datasets.simulate(
        n_cells, n_genes, n_groups=3, phi=0.3, depth=3 * n_genes, marker_fraction=0.15, rng=1
    )
    counts, rng = adata.X.toarray(), np.random.default_rng(2)
    counts[EMPTY_CELL], counts[:, ZERO_GENE] = 0, 0
    adata.X = sparse.csr_matrix(counts)
    adata.obs["batch"] = pd.Categorical(rng.choice(["a", "b"], n_cells))
    adata.obs["age"] = rng.normal(50, 10, n_cells)
    adata.obs["area"] = adata.obs["size_factor"] / 7 * (counts.sum(axis=1) > 0)
    return adata


def example(n_cells=240, n_genes=120):
    return _example(n_cells, n_genes).copy()


def wrap(values, **obs):
    values = values if sparse.issparse(values) else np.asarray(values)
    adata = anndata.AnnData(values)
    for name, column in obs.items():
        adata.obs[name] = column
    return adata


def dense(matrix):
    matrix = matrix.compute() if hasattr(matrix, "compute") else matrix
    return np.array(matrix.toarray() if sparse.issparse(matrix) else matrix, np.float64)


def analytic_means(y, size=None):
    size = y.sum(axis=1) if size is None else np.asarray(size)
    return np.outer(size, y.sum(axis=0)) / size.sum()


def pearson(y, mu, phi, clip=np.inf, floor=0.0):
    with np.errstate(invalid="ignore", divide="ignore"):
        r = (y - mu) / np.sqrt(np.maximum(mu + phi * mu**2, floor))
    return np.clip(np.where(mu > 0, r, 0), -clip, clip)


def means(adata):
    return scp.get.fitted_means(adata, dtype="float64").to_numpy()


def layer(adata, **keywords):
    return dense(scp.pp.pearson_residuals(adata, dtype="float64", out=True, **keywords).residuals)


def stored_formula(adata):
    """The residuals, from the stored means, dispersions, floor and clip."""
    record = adata.uns["nb"]
    if record["split_by"]:
        split = adata.obs["nb_split"].to_numpy()
        phi = adata.varm["nb_phi"].T[split]
        floor = np.broadcast_to(record["variance_floor"], len(record["splits"]))[split, None]
    else:
        phi, floor = adata.var["nb_phi"].to_numpy(), record["variance_floor"]
    return pearson(dense(adata.X), means(adata), phi, record["clip"], floor)


def assert_residuals(actual, expected, tolerance=1e-10):
    """|error| ≤ tolerance · (1 + |r|)."""
    np.testing.assert_allclose(dense(actual), expected, rtol=tolerance, atol=tolerance)


def assert_pca(scores, variance, residuals, active=None, design=None):
    """Against a dense float64 SVD: variances to 1e-4, and scores to 1e-3 of their scale."""
    active = np.ones(len(residuals), bool) if active is None else np.asarray(active)
    design = np.ones((len(residuals), 1)) if design is None else np.asarray(design, float)
    residuals, design = residuals[active], design[active]
    centred = residuals - design @ np.linalg.lstsq(design, residuals, rcond=None)[0]
    left, singular, _ = np.linalg.svd(centred, full_matrices=False)
    count = scores.shape[1]
    np.testing.assert_allclose(variance, singular[:count] ** 2 / (len(centred) - 1), rtol=1e-4)
    gaps = np.abs(np.diff([np.inf, *singular, 0]))
    apart = (np.minimum(gaps[:-1], gaps[1:]) > 1e-3 * singular)[:count]
    assert apart.any()
    expected = (left * singular)[:, :count]
    expected *= np.sign((expected * scores[active]).sum(axis=0))
    error = np.abs(scores[active] - expected).max(axis=0) / expected.std(axis=0)
    assert error[apart].max() < 1e-3
    assert not scores[~active].any()


def _assert_same(left, right):
    if isinstance(left, pd.DataFrame):
        pd.testing.assert_frame_equal(left, right)
    elif hasattr(left, "items") and not sparse.issparse(left):
        assert set(left) == set(right)
        for key in left:
            _assert_same(left[key], right[key])
    elif sparse.issparse(left) or hasattr(left, "compute"):
        np.testing.assert_array_equal(dense(left), dense(right))
    else:
        np.testing.assert_array_equal(left, right)


def assert_same_anndata(left, right):
    for name in ("X", "obs", "var", "obsm", "varm", "layers", "uns"):
        _assert_same(getattr(left, name), getattr(right, name))


@contextmanager
def refused(adata, match, error=ValueError):
    """The call must raise, and leave `adata` as it was."""
    before = adata.copy()
    with pytest.raises(error, match=match):
        yield
    assert_same_anndata(adata, before)


def save(adata, path):
    """Write h5ad or zarr, by the suffix."""
    with anndata.settings.override(allow_write_nullable_strings=True):
        (adata.write_h5ad if path.suffix == ".h5ad" else adata.write_zarr)(path)
    return path


def reloaded(adata, path):
    return (anndata.read_h5ad if path.suffix == ".h5ad" else anndata.read_zarr)(save(adata, path))
