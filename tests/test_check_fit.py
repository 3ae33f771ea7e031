"""`tl.check_fit` and its figure."""

import anndata
import dask.array
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import EMPTY_CELL, dense, example, means, real, refused, reloaded, save

import scpearson as scp

TABLES = "by_abundance", "by_depth", "by_group", "quantiles"


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def check(adata, **keywords):
    scp.tl.check_fit(adata, **keywords)
    return adata.uns["fit_check"]


def assert_same_check(left, right):
    for name in TABLES:
        pd.testing.assert_frame_equal(
            left[name], right[name], rtol=1e-6, atol=1e-9, check_index_type=False
        )
    assert left["technical_theta"] == pytest.approx(right["technical_theta"])


def supply(adata):
    rng = np.random.default_rng(0)
    adata.layers["phi"] = rng.uniform(0.1, 0.5, adata.shape)
    scp.pp.fit_nb(adata)
    scp.pp.pearson_residuals(adata, mean=means(adata), phi="layers.phi", rank=1)


FITS = {
    "analytic": lambda adata: scp.pp.fit_nb(adata, clip=2, variance_floor=1),
    "poisson": lambda adata: scp.pp.fit_nb(adata, phi=0),
    "amplified": lambda adata: scp.pp.fit_nb(adata, amplification=2, theta=10),
    "split": lambda adata: scp.pp.fit_nb(adata, split_by="batch"),
    "recipe": lambda adata: scp.pp.recipe(adata, n_top_genes=60),
    "groups": lambda adata: scp.pp.fit_nb(adata, method="glm", design="~ group"),
    "covariate": lambda adata: scp.pp.fit_nb(adata, method="glm", design="~ age"),
    "sloped": lambda adata: scp.pp.fit_nb(adata, method="glm", depth_model="regression"),
    "sct_v2": lambda adata: scp.pp.fit_nb(adata, method="sct_v2"),
    "supplied": supply,
}


@pytest.mark.parametrize("fit", FITS)
def test_against_dense_formulas(adata, fit):
    FITS[fit](adata)
    alpha, active = adata.uns["nb"]["amplification"], np.arange(adata.n_obs) != EMPTY_CELL
    genes = dense(adata.X).mean(axis=0) > 0.5
    record = check(adata, by="batch", mask=genes)
    assert record["n_informative_genes"] == genes.sum()
    phi = adata.layers["phi"] if fit == "supplied" else adata.var.get("nb_phi", 0.01)
    y, mu, phi = (
        np.broadcast_to(each, adata.shape)[np.ix_(active, genes)]
        for each in (dense(adata.X), means(adata), phi)
    )
    variance = alpha * mu + phi * mu**2
    r = (y - mu) / np.sqrt(variance)
    zeros = (
        np.exp(-mu)
        if fit == "poisson"
        else stats.nbinom.pmf(0, 1 / phi, 1 / (1 + phi * mu / alpha))
    )
    columns = {"residual_mean": r, "observed_zeros": y == 0, "expected_zeros": zeros}
    half_decades = np.floor(2 * np.log10(y.mean(axis=0)))
    for table, axis, labels in (
        ("by_group", 1, adata.obs["batch"].to_numpy()[active]),
        ("by_abundance", 0, half_decades),
    ):
        for name, values in columns.items():
            expected = pd.Series(values.mean(axis=axis)).groupby(labels).mean()
            np.testing.assert_allclose(record[table][name], expected, rtol=1e-6, atol=1e-9)
    mean_square = adata.obs["fit_mean_square"].to_numpy()
    assert np.isnan(mean_square[EMPTY_CELL])
    leverage = 1 - (r**2).mean(axis=1) / mean_square[active]
    assert 0 < leverage.min() < leverage.max() < 0.1
    assert record["by_depth"]["n_cells"].sum() == active.sum()


def test_a_steep_gene_is_exact(adata):
    counts, depth = dense(adata.X), adata.obs["area"].to_numpy()
    counts[:, 0] = np.random.default_rng(0).poisson(20 * (depth / depth.max()) ** 6)
    adata.X = counts
    scp.pp.fit_nb(adata, method="glm", depth_model="regression", size_factors="area", phi=0.1)
    assert adata.var["nb_slope"].iloc[0] > 4
    found = check(adata, mask=["gene_0", "gene_1"])["by_group"]["residual_mean"].item()
    residuals = scp.get.residuals(adata, ["gene_0", "gene_1"], dtype="float64")[depth > 0]
    assert found == pytest.approx(residuals.to_numpy().mean(), abs=1e-9)


def bulk(n_samples, phi):
    adata = scp.datasets.simulate(n_samples, 5000, phi=phi, depth=1e6, depth_spread=0.6, rng=0)
    position = np.arange(n_samples)
    adata.obs["pair"], adata.obs["odd"] = (position // 2).astype(str), position % 2 == 1
    adata.obs["small"] = position < 2
    return adata


@pytest.mark.parametrize("phi", [0.02, 0.3])
@pytest.mark.parametrize(("n_samples", "design"), [(8, "~ pair + odd"), (10, "~ small")])
def test_mean_square_is_one_in_small_studies(n_samples, design, phi):
    adata = bulk(n_samples, phi)
    scp.pp.fit_nb(adata, method="glm", design=design, phi=phi, size_factors="size_factor")
    record = check(adata)
    np.testing.assert_allclose(adata.obs["fit_mean_square"], 1, atol=0.07)
    assert record["by_group"]["residual_variance"].item() == pytest.approx(1, abs=0.03)
    assert record["technical_theta"] == pytest.approx(1 / phi, rel=0.2)


def test_supplied_means_with_only_a_rank():
    adata = bulk(8, 0.02)
    scp.pp.fit_nb(adata, method="glm", design="~ pair + odd", phi=0.02, size_factors="size_factor")
    scp.pp.pearson_residuals(adata, mean=means(adata), phi=0.02, rank=5, mask=adata.var_names[9:])
    check(adata)
    assert adata.obs["fit_mean_square"].mean() == pytest.approx(1, abs=0.03)


def test_a_sample_alone_in_its_group_has_no_mean_square():
    adata = bulk(5, 0.02)
    scp.pp.fit_nb(adata, method="glm", design="~ pair", phi=0.02)
    assert list(check(adata, by="pair")["by_group"].index) == ["0", "1"]
    assert adata.obs["fit_mean_square"].isna().tolist() == [False] * 4 + [True]


def test_a_true_model_passes():
    adata = scp.datasets.simulate(1500, 400, phi=0.2, depth=400, with_means=True, rng=0)
    scp.pp.pearson_residuals(adata, mean="layers.mean", phi=0.2, rank=0)
    record = check(adata)
    for table in (record["by_depth"], record["by_abundance"].query("n_genes > 10")):
        np.testing.assert_allclose(table["residual_variance"], 1, atol=0.05)
        np.testing.assert_allclose(table["observed_zeros"], table["expected_zeros"], atol=0.005)
    np.testing.assert_allclose(*record["quantiles"].query("-2.5 < normal < 2.5").T.values, atol=0.1)
    assert record["model_theta"] == pytest.approx(5)


@pytest.mark.parametrize("theta", [100, 10, 2])
def test_variable_genes_do_not_drag_theta_down(theta):
    adata = scp.datasets.simulate(1000, 1000, n_groups=5, phi=1 / theta, rng=0)
    scp.pp.fit_nb(adata)
    assert check(adata)["technical_theta"] == pytest.approx(theta, rel=0.1)


@pytest.mark.parametrize("method", ["analytic", "glm", "sct_v2", "sct_v1"])
def test_theta_does_not_depend_on_the_method(method):
    adata = scp.datasets.simulate(600, 500, phi=0.05, rng=1)
    scp.pp.fit_nb(adata, method=method, split_by=np.arange(600) % 2)
    assert check(adata)["technical_theta"] == pytest.approx(20, rel=0.15)


def test_zeros_of_read_counts():
    molecules = dense(scp.datasets.simulate(300, 500, phi=0.1, depth=500, rng=0).X)
    adata = anndata.AnnData(np.random.default_rng(0).poisson(50 * molecules))
    scp.pp.fit_nb(adata, amplification=50, theta=10)
    table = check(adata)["by_abundance"]
    np.testing.assert_allclose(table["observed_zeros"], table["expected_zeros"], atol=0.02)


def test_theta_of_a_technical_control():
    adata = real("control_svensson_ercc")
    first, second = (adata[cells].copy() for cells in adata.obs.groupby("sample").indices.values())
    for dilution in (first, second):
        scp.pp.fit_nb(dilution, amplification=1)
    assert check(first)["technical_theta"] == pytest.approx(130, rel=0.1)
    assert check(second)["technical_theta"] > 130  # Its abundant spike-ins have 170 to 500.


def named(figure):
    return {text.get_text() for ax in figure.axes for text in ax.texts}


@pytest.mark.parametrize(("fault", "culprits"), [("none", []), ("noise", [2, 3]), ("swap", [0, 1])])
def test_bad_samples_are_named(fault, culprits):
    adata, rng = real("bulk_airway"), np.random.default_rng(0)
    counts = dense(adata.X)
    if fault == "noise":  # In a paired design, a sample shares its misfit with its partner.
        counts[2] = rng.poisson(counts[2] * rng.gamma(10, 0.1, adata.n_vars))
    adata.X = counts[[1, 0, *range(2, 8)]] if fault == "swap" else counts
    scp.pp.fit_nb(adata, method="glm", design="~ cell_line + dex")
    check(adata)
    assert named(scp.pl.check_fit(adata)) == set(adata.obs_names[culprits])


@pytest.mark.parametrize("fit", ["split", "supplied"])
def test_independent_of_container_blocks_and_order(adata, fit, tmp_path, monkeypatch):
    FITS[fit](adata)
    backed = anndata.read_h5ad(save(adata, tmp_path / "a.h5ad"), backed="r")
    lazy = anndata.experimental.read_lazy(save(adata, tmp_path / "a.zarr"))
    reversed_, chunked = adata[::-1, ::-1].copy(), adata.copy()
    chunked.X = dask.array.from_array(dense(adata.X), ((1, 0, 100, 139), -1))
    expected = check(adata, by="group")
    monkeypatch.setattr(scp.settings, "block_bytes", 20_000)
    for other in (backed, lazy, reversed_, chunked):
        assert_same_check(check(other, by="group", n_jobs=2), expected)
        found = other.obs["fit_mean_square"][adata.obs_names]
        np.testing.assert_allclose(found, adata.obs["fit_mean_square"], rtol=1e-9)


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_survives_a_file(adata, name, tmp_path):
    scp.pp.fit_nb(adata)
    expected = check(adata, by=["group", "batch"], mask=adata.var_names[:100])
    assert expected["by_group"].index[1] == "group_0, b"
    loaded = reloaded(adata, tmp_path / name)
    assert_same_check(loaded.uns["fit_check"], expected)
    assert len(scp.pl.check_fit(loaded).axes) == 6
    assert list(check(loaded)["by_group"].index) == ["all"]


def test_groups_of_one_and_missing_labels(adata):
    scp.pp.fit_nb(adata)
    adata.obs["name"] = [None, *adata.obs_names[1:]]
    table = check(adata, by="name")["by_group"]
    assert len(table) == adata.n_obs - 2
    np.testing.assert_allclose(
        table["residual_variance"], adata.obs["fit_mean_square"][table.index]
    )
    assert len(check(adata, by=["batch", "name"])["by_group"]) == len(table)


def test_refusals(adata):
    with refused(adata, "no fitted model"):
        check(adata)
    scp.pp.fit_nb(adata)
    with refused(adata, "No gene can check"):
        check(adata, mask=["gene_5"])
    with refused(fewer := adata[:100].copy(), "reuse_model"):
        check(fewer)
    assert check(fewer, reuse_model=True)["n_obs"] == 100
    adata.uns["fit_check"] = "the user's"
    with refused(adata, "no record"):
        check(adata)


def test_plot_refuses_a_stale_check(adata):
    scp.pp.fit_nb(adata)
    with pytest.raises(ValueError, match="no check"):
        scp.pl.check_fit(adata)
    check(adata)
    with pytest.raises(ValueError, match="100 are left"):
        scp.pl.check_fit(adata[:100])
    scp.pp.fit_nb(adata, theta=5)
    with pytest.raises(ValueError, match=r"scp\.tl\.check_fit"):
        scp.pl.check_fit(adata)


def test_plot_names_outliers_in_plain_text():
    adata = example()
    counts = dense(adata.X)
    counts[0] = counts[0, ::-1] * (counts.sum(axis=0) > 0)
    adata.X, adata.obs_names = counts, [r"$\bad$", *adata.obs_names[1:]]
    adata.obs[r"$\by$"] = adata.obs["batch"].cat.rename_categories([r"$\a$", "b"])
    scp.pp.fit_nb(adata, phi=0.3)
    check(adata)
    figure = scp.pl.check_fit(adata, by=r"$\by$", n_labels=1)
    figure.canvas.draw()
    assert named(figure) == {r"$\bad$"}
