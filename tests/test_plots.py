"""Plots draw the stored numbers, and users' names as plain text."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats
from support import dense, layer, means

import scpearson as scp

NOT_MATHEMATICS = r"$\nonsense{$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def points(ax, label):
    (found,) = (each for each in ax.collections if each.get_label().startswith(label))
    return np.asarray(found.get_offsets())


def test_residual_variance(adata):
    scp.pp.recipe(adata, n_top_genes=20, n_comps=2)
    own = plt.subplots()[1]
    assert scp.pl.residual_variance(adata, n_labels=3, ax=own) is own
    selected = adata.var[adata.var["highly_variable"]]
    np.testing.assert_allclose(points(own, "selected"), selected[["means", "residual_variances"]])
    top = selected.nlargest(3, "residual_variances").index
    assert [text.get_text() for text in own.texts] == list(top)


def test_residual_variance_without_a_selection(adata):
    with pytest.raises(ValueError, match="highly_variable_genes"):
        scp.pl.residual_variance(adata)
    scp.pp.fit_nb(adata)
    scp.pp.pearson_residuals(adata)
    drawn = points(scp.pl.residual_variance(adata), "other")[:, 1]
    np.testing.assert_allclose(drawn, adata.var["pearson_residuals_variance"].dropna())


def test_dispersion_of_one_split(adata):
    scp.pp.fit_nb(adata, method="glm", split_by="batch")
    ax, present = scp.pl.dispersion(adata, split="b"), np.isfinite(adata.varm["nb_phi_raw"][:, 1])
    np.testing.assert_allclose(points(ax, "raw")[:, 1], adata.varm["nb_phi_raw"][present, 1])
    np.testing.assert_allclose(points(ax, "used")[:, 1], adata.varm["nb_phi"][present, 1])
    with pytest.raises(ValueError, match="'a', 'b'"):
        scp.pl.dispersion(adata, split="c")


def test_gene_fit(adata):
    scp.pp.fit_nb(adata, theta=4)
    ax, size = scp.pl.gene_fit(adata, "gene_9", level=0.8), adata.obs["nb_size_factor"]
    mu = np.sort(means(adata)[size > 0, 9])
    np.testing.assert_array_equal(points(ax, "counts")[:, 1], dense(adata.X)[size > 0, 9])
    np.testing.assert_allclose(ax.lines[0].get_ydata(), mu)
    band = ax.collections[1].get_paths()[0].vertices[:, 1]
    assert band.max() == stats.nbinom.ppf(0.9, 4, 4 / (4 + mu[-1]))


@pytest.mark.parametrize("design", ["~ group", "~ group + age"])
def test_residuals_of_a_count_model(adata, design):
    scp.pp.fit_nb(adata, method="glm", design=design)
    active = adata.obs["nb_size_factor"] > 0
    expected = np.column_stack([means(adata)[active, 9], layer(adata)[active, 9]])
    np.testing.assert_allclose(points(scp.pl.residuals(adata, "gene_9"), ""), expected)
    drawn = points(scp.pl.residuals(adata, "gene_9", against="age"), "")
    np.testing.assert_allclose(drawn[:, 0], adata.obs["age"][active])
    labels = scp.pl.gene_fit(adata, "gene_9").get_legend_handles_labels()[1]
    curves = {"baseline", "group[T.group_1]", "group[T.group_2]"}
    assert set(labels) - {"95% band"} == ({"counts", "fitted mean"} if "age" in design else curves)


def test_residuals_of_a_linear_model(adata):
    with pytest.raises(ValueError, match="residuals_out"):
        scp.pl.residuals(adata, "gene_9", model="lm")
    scp.tl.residual_variance(adata, design="~ group", residuals_out="e", dtype="float64")
    y = adata.to_df()["gene_9"].astype(float)
    fitted = y.groupby(adata.obs["group"], observed=True).transform("mean")
    drawn = points(scp.pl.residuals(adata, "gene_9", model="lm"), "")
    np.testing.assert_allclose(drawn, np.column_stack([fitted, y - fitted]), atol=1e-9)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_names_stay_text(adata):
    adata.var_names = [NOT_MATHEMATICS, *["twin"] * (adata.n_vars - 1)]
    adata.obs[NOT_MATHEMATICS] = np.where(adata.obs["batch"] == "a", NOT_MATHEMATICS, "$b$")
    scp.pp.fit_nb(adata, method="glm", split_by=NOT_MATHEMATICS)
    scp.pp.highly_variable_genes(adata)
    axes = [
        scp.pl.residual_variance(adata, n_labels=adata.n_vars),
        scp.pl.dispersion(adata, split=NOT_MATHEMATICS),
        scp.pl.gene_fit(adata, NOT_MATHEMATICS),
        scp.pl.residuals(adata, NOT_MATHEMATICS, against=NOT_MATHEMATICS),
    ]
    for ax in axes:
        ax.figure.canvas.draw()  # This is where mathematics would be parsed, and fail.
    assert {text.get_text() for text in axes[0].texts} == {NOT_MATHEMATICS, "twin"}
    assert {ax.get_title() for ax in axes[1:]} == {NOT_MATHEMATICS}
    with pytest.raises(ValueError, match="var_names_make_unique"):
        scp.pl.gene_fit(adata, "twin")
