"""A stored model is reused exactly, or refused with a reason."""

from pathlib import Path

import anndata
import numpy as np
import pytest
from scipy import sparse
from support import assert_residuals, dense, layer, means, pearson, refused, reloaded

import scpearson as scp

FITS = [
    {},
    {"split_by": "batch"},
    {"method": "sct_v2", "split_by": "batch"},
    {"method": "sct_v1"},
    {"method": "glm", "design": "~ group + age", "depth_model": "regression"},
    {"method": "glm", "design": "~ group", "split_by": "batch"},
]


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("fit", [*FITS, None], ids=str)
def test_round_trip(adata, tmp_path, fit, suffix):
    if fit is None:
        scp.pp.pearson_residuals(adata, mean=np.full(adata.shape, 2.0), theta=3, design="~ group")
    else:
        scp.pp.fit_nb(adata, **fit)
        scp.pp.corrected_counts(adata)
    scp.pp.pearson_residuals(adata)
    scp.pp.highly_variable_genes(adata, n_top_genes=40)
    scp.pp.pca(adata, n_comps=5, mask=None)
    scp.tl.residual_variance(adata, design="~ batch", moderate=True)
    loaded = reloaded(adata, tmp_path / f"a.{suffix}")
    result = scp.pp.pearson_residuals(loaded, out=True)
    np.testing.assert_array_equal(result.residuals, adata.layers["pearson_residuals"])
    np.testing.assert_array_equal(result.df, adata.var["pearson_residuals_df"])
    again = scp.pp.pca(loaded, n_comps=5, mask=None, out=True)
    np.testing.assert_array_equal(again.scores, adata.obsm["X_pca"])
    scp.pp.pearson_residuals(loaded)
    reloaded(loaded, tmp_path / f"b.{suffix}")


@pytest.mark.parametrize("fit", FITS, ids=str)
def test_reordering_cells_and_dropping_genes(adata, fit):
    scp.pp.fit_nb(adata, **fit)
    cells, genes = np.random.default_rng(0).permutation(adata.n_obs), [50, 3, 5, 20]
    assert_residuals(layer(adata[cells][:, genes]), layer(adata)[cells][:, genes])


@pytest.mark.parametrize("fit", FITS, ids=str)
def test_dropped_cells(adata, fit):
    scp.pp.fit_nb(adata, **fit)
    cells = (adata.obs["batch"] == "b").to_numpy()
    part, expected = adata[cells].copy(), layer(adata)[cells]
    for step in ("pearson_residuals", "highly_variable_genes", "pca", "corrected_counts"):
        with refused(part, "reuse_model=True"):
            getattr(scp.pp, step)(part)
        getattr(scp.pp, step)(part, reuse_model=True)
    assert_residuals(scp.get.residuals(part, dtype="float64"), expected)
    assert_residuals(part.layers["pearson_residuals"], expected, 1e-4)


def test_reuse_counts_the_rank_of_the_remaining_rows(adata):
    scp.pp.fit_nb(adata, method="glm", design="~ group")
    part = adata[(adata.obs["group"] != "group_0") & (adata.obs["area"] > 0)]
    assert scp.pp.pearson_residuals(part, reuse_model=True, out=True).df.max() == part.n_obs - 2


def test_changed_and_moved_counts(adata):
    scp.pp.fit_nb(adata)
    expected, adata.layers["counts"] = layer(adata), adata.X.copy()
    y = dense(adata.X)
    for changed in (np.log1p(y), y * 2, y[::-1], y[:, ::-1]):
        adata.X = changed.copy()
        with refused(adata, r"changed since the fit.*`use=`"):
            scp.pp.pearson_residuals(adata)
    assert_residuals(layer(adata, use="counts"), expected)


@pytest.mark.parametrize("merge", [None, "first"])
def test_concatenated_fits(adata, merge):
    parts = [adata[:100].copy(), adata[100:].copy()]
    for part in parts:
        scp.pp.fit_nb(part)
    joined = anndata.concat(parts, merge=merge, uns_merge=merge)
    with refused(joined, "different fits"):
        scp.pp.pearson_residuals(joined)


def test_no_model_half_a_model_and_a_later_format(adata):
    with refused(adata, r"pp\.fit_nb"):
        scp.pp.pca(adata)
    scp.pp.fit_nb(adata)
    del adata.varm["nb_coefficients"]
    with refused(adata, r"lacks varm\.nb_coefficients"):
        scp.get.residuals(adata)
    adata.uns["nb"]["format_version"] += 1
    with refused(adata, "Upgrade"):
        scp.get.residuals(adata)


def test_a_new_fit_removes_the_old_one(adata):
    fresh = adata.copy()
    scp.pp.fit_nb(adata, **FITS[-1])
    for each in (adata, fresh):
        scp.pp.fit_nb(each)
    for container in ("obs", "var", "obsm", "varm"):
        assert set(getattr(adata, container)) == set(getattr(fresh, container))


def test_a_stored_formula_is_never_evaluated(adata, tmp_path):
    scp.pp.fit_nb(adata, method="glm", design="~ group")
    adata.uns["nb"]["design"] = f"~ I(open({str(tmp_path / 'ran')!r}, 'w'))"
    scp.pp.pearson_residuals(adata)
    scp.pp.highly_variable_genes(adata, batch="batch")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("stored/*.h5ad")), ids=str)
def test_files_of_earlier_versions_open(path):
    stored = anndata.read_h5ad(path)
    result = scp.pp.pearson_residuals(stored, out=True)
    assert_residuals(result.residuals, stored.layers["pearson_residuals"], 1e-5)
    np.testing.assert_array_equal(result.df, stored.var["pearson_residuals_df"])
    if "pca" in stored.uns and "integration" not in stored.uns:
        assert_residuals(scp.tl.project(stored, stored, out=True), stored.obsm["X_pca"], 1e-4)
    if "pca" in stored.uns:
        # A new PCA may weigh its components otherwise, but they are the same components.
        again = scp.pp.pca(stored, n_comps=stored.varm["PCs"].shape[1], out=True)
        assert_residuals(again.loadings, stored.varm["PCs"], 1e-4)


@pytest.mark.parametrize("source", ["obsm", "coo"])
def test_supplied_means_follow_their_genes(adata, source):
    mu = adata.obsm["mu"] = np.random.default_rng(0).uniform(1, 5, adata.shape)
    mean = "obsm.mu" if source == "obsm" else sparse.coo_matrix(mu)
    scp.pp.pearson_residuals(adata, mean=mean, phi=0.1, rank=0)
    assert_residuals(layer(adata[:, ::-2]), pearson(dense(adata.X), mu, 0.1)[:, ::-2])
    del adata.layers["nb_mean"]
    with refused(adata, "Supply it again"):
        layer(adata)


def test_a_supplied_model_keeps_its_mask(adata):
    mask = np.arange(adata.n_vars) > 0
    scp.pp.pearson_residuals(adata, mean=np.where(mask, 2, np.nan), phi=0.1, rank=0, mask=mask)
    assert_residuals(layer(adata), adata.layers["pearson_residuals"], 1e-6)
    assert scp.get.residuals(adata).columns.equals(adata.var_names[mask])
    with refused(adata, "outside the `mask`"):
        scp.get.residuals(adata, ["gene_0", "gene_1"])


def test_the_counts_and_the_layer_of_a_model_stay_true(adata):
    adata.layers["counts"] = adata.X.copy()
    scp.pp.fit_nb(adata, use="counts")
    with refused(adata, "would overwrite"):
        scp.tl.residual_variance(adata, residuals_out="counts")
    scp.pp.pearson_residuals(adata)
    scp.pp.pearson_residuals(adata, out="var.pearson_residuals")
    with refused(adata, "Delete that layer"):
        scp.pp.pearson_residuals(adata, out="var.pearson_residuals", clip=1)
    adata.var["nb_phi"] = -1.0
    with refused(adata, "φ is negative"):
        layer(adata)


@pytest.mark.parametrize("name", ["mu", "phi"])
def test_edited_supplied_values_are_used(adata, name):
    adata.layers["mu"], adata.layers["phi"] = np.full((2, *adata.shape), 2.0)
    scp.pp.pearson_residuals(adata, mean="mu", phi="layers.phi", rank=0)
    adata.layers[name] *= 0.9
    assert_residuals(layer(adata), pearson(dense(adata.X), adata.layers["mu"], adata.layers["phi"]))


@pytest.mark.parametrize(
    "entry", ["obs.nb_size_factor", "var.nb_phi", "varm.nb_coefficients", "obsm.nb_design"]
)
def test_edited_parameters_are_used(adata, entry):
    scp.pp.fit_nb(adata, method="glm", design="~ group", phi=0.1)
    adata, (container, key) = adata[:, 6:].copy(), entry.split(".")
    getattr(adata, container)[key] = getattr(adata, container)[key] * 1.1
    rates = np.exp(adata.obsm["nb_design"] @ adata.varm["nb_coefficients"].T)
    mu = adata.obs[["nb_size_factor"]].to_numpy() * rates * (means(adata) > 0)
    assert_residuals(layer(adata), pearson(dense(adata.X), mu, adata.var["nb_phi"].to_numpy()))


@pytest.mark.parametrize("change", [np.log1p, lambda y: y // 2])
def test_lower_counts_show_after_cells_and_genes_were_dropped(adata, change):
    scp.pp.fit_nb(adata, allow_fractional=True)
    part = adata[1:, 1:].copy()
    assert_residuals(layer(part, reuse_model=True), layer(adata)[1:, 1:])
    part.X = change(dense(part.X))
    with refused(part, "counts have changed"):
        scp.get.residuals(part)
