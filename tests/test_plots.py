"""Plots draw the stored numbers, and users' names as plain text."""

from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import dense, layer, means

import scpearson as scp
from scpearson.pl import spectrum
from scpearson.pl._style import label_points

NOT_MATHEMATICS = r"$\nonsense{$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def points(ax, label):
    (found,) = (each for each in ax.collections if each.get_label().startswith(label))
    return np.asarray(found.get_offsets())


def texts(labels):
    return [label.get_text() for label in labels]


def mean_counts(adata):
    return dense(adata.X).mean(axis=0)


@pytest.mark.parametrize("statistic", ["variance", "deviance"])
def test_residual_variance_names_the_top_ranks(adata, statistic):
    scp.pp.recipe(adata, n_top_genes=20, n_comps=2)
    scp.pp.highly_variable_genes(adata, statistic=statistic)
    own = plt.subplots()[1]
    assert scp.pl.residual_variance(adata, n_labels=8, ax=own) is own
    selected = adata.var[adata.var["highly_variable"]]
    drawn = points(own, "selected by deviance" if statistic == "deviance" else "selected (20)")
    np.testing.assert_allclose(drawn, selected[["means", "residual_variances"]])
    assert texts(own.texts) == list(selected.nsmallest(8, "highly_variable_rank").index)


def test_residual_variance_is_of_the_current_model(adata):
    with pytest.raises(ValueError, match="fit_nb"):
        scp.pl.residual_variance(adata)
    scp.pp.recipe(adata, n_top_genes=20, n_comps=2)
    scp.pp.pearson_residuals(adata, out="var.pearson_residuals")
    scp.pp.fit_nb(adata, method="glm", design="~ group")
    expected = np.column_stack(
        [mean_counts(adata), scp.pp.pearson_residuals(adata, out=True).variance]
    )[mean_counts(adata) > 0]
    ax = scp.pl.residual_variance(adata, n_labels=0)
    np.testing.assert_allclose(points(ax, "other"), expected, rtol=1e-5)

    scp.pp.pearson_residuals(adata, out="var.glm")
    ax = scp.pl.residual_variance(adata, n_labels=0)
    np.testing.assert_allclose(points(ax, "other"), expected, rtol=1e-5)
    assert ax.get_title().startswith("GLM ~ group\nvar['glm_variance']")

    scp.pp.highly_variable_genes(adata, n_top_genes=7, out="var.top")
    ax = scp.pl.residual_variance(adata, key="top", n_labels=0)
    top = adata.var.loc[adata.var["top"], ["top_means", "top_residual_variances"]]
    np.testing.assert_allclose(points(ax, "selected"), top)
    with pytest.raises(ValueError, match="'top', 'glm'"):
        scp.pl.residual_variance(adata, key="hvg")


def test_residual_variance_after_scanpys_selection(adata):
    adata.var["means"], adata.var["residual_variances"] = 1.0, np.arange(adata.n_vars) + 1.0
    adata.var["highly_variable"] = adata.var["residual_variances"] > adata.n_vars - 2
    adata.uns["hvg"] = {"flavor": "pearson_residuals", "computed_on": "adata.X"}
    assert texts(scp.pl.residual_variance(adata).texts) == list(adata.var_names[:-3:-1])
    scp.pp.fit_nb(adata)
    assert "computed for this plot" in scp.pl.residual_variance(adata, n_labels=0).get_title()


@pytest.mark.parametrize("design", ["~ 1", "~ age"])
def test_dispersion_of_one_split(adata, design):
    scp.pp.fit_nb(adata, method="glm", design=design, split_by="batch")
    fitted = means(adata)
    adata.X = adata.X.log1p()  # The counts are not needed.
    ax, present = scp.pl.dispersion(adata, split="b"), np.isfinite(adata.varm["nb_phi_raw"][:, 1])
    in_b = (adata.obs["batch"] == "b").to_numpy()
    own, used = points(ax, "each gene"), points(ax, "used")
    np.testing.assert_allclose(own[:, 0], fitted[in_b].mean(axis=0)[present], rtol=1e-5)
    np.testing.assert_allclose(own[:, 1], adata.varm["nb_phi_raw"][present, 1])
    np.testing.assert_allclose(used[:, 1], adata.varm["nb_phi"][present, 1])
    with pytest.raises(ValueError, match="'a', 'b'"):
        scp.pl.dispersion(adata, split="c")


def test_a_given_dispersion_is_shown_alone(adata):
    scp.pp.fit_nb(adata)
    ax, mean = scp.pl.dispersion(adata), mean_counts(adata)
    assert len(ax.collections) == 1
    drawn = points(ax, "used by the model: θ = 100")
    np.testing.assert_allclose(drawn[:, 0], mean[mean > 0])
    np.testing.assert_allclose(drawn[:, 1], 0.01)


def test_gene_fit(adata):
    scp.pp.fit_nb(adata, theta=4)
    ax, size = scp.pl.gene_fit(adata, "gene_9", level=0.8), adata.obs["nb_size_factor"]
    mu = np.sort(means(adata)[size > 0, 9])
    np.testing.assert_array_equal(points(ax, "counts")[:, 1], dense(adata.X)[size > 0, 9])
    np.testing.assert_allclose(ax.lines[0].get_ydata(), mu)
    band = ax.collections[1].get_paths()[0].vertices[:, 1]
    assert band.max() == stats.nbinom.ppf(0.9, 4, 4 / (4 + mu[-1]))


def test_the_band_follows_amplification(adata):
    adata.X = adata.X * 30
    scp.pp.fit_nb(adata, theta=4, amplification=30)
    mu = means(adata)[:, 9].max()
    band = scp.pl.gene_fit(adata, "gene_9", level=0.8).collections[1].get_paths()[0].vertices
    assert band[:, 1].max() == 30 * stats.nbinom.ppf(0.9, 4, 4 / (4 + mu / 30))


def test_many_groups_stand_side_by_side(adata):
    scp.pp.fit_nb(adata, method="glm", design="~ group * batch", phi=0.3)
    ax, active = scp.pl.gene_fit(adata, "gene_9"), adata.obs["nb_size_factor"] > 0
    in_a = ["baseline", "group[group_1]", "group[group_2]"]
    in_b = ["batch[b]", "group[group_1], batch[b]", "group[group_2], batch[b]"]
    groups = np.array([in_a, in_b])[adata.obs["batch"].cat.codes, adata.obs["group"].cat.codes]
    names, drawn = texts(ax.get_xticklabels()), points(ax, "counts")
    assert names == in_a + in_b
    assert [names[round(x)] for x in drawn[:, 0]] == list(groups[active])
    np.testing.assert_array_equal(drawn[:, 1], dense(adata.X)[active, 9])
    for name, curve in zip(names, ax.lines, strict=True):
        mu = means(adata)[active & (groups == name), 9]
        np.testing.assert_allclose(curve.get_ydata(), np.sort(mu), rtol=1e-5)


def test_bulk_samples_are_named(adata):
    bulk = adata[10:18].copy()
    bulk.obs["treated"] = [True, False] * 4
    scp.pp.fit_nb(bulk, method="glm", design="~ treated", phi=0.1)
    ax, order = scp.pl.gene_fit(bulk, "gene_9"), [1, 3, 5, 7, 0, 2, 4, 6]
    groups = np.where(bulk.obs["treated"], "treated[True]", "baseline")
    names = [f"{name} ({group})" for name, group in zip(bulk.obs_names, groups, strict=True)]
    assert texts(ax.get_xticklabels()) == [names[at] for at in order]
    np.testing.assert_array_equal(points(ax, "counts")[:, 1], dense(bulk.X)[order, 9])
    np.testing.assert_allclose(points(ax, "fitted")[:, 1], means(bulk)[order, 9], rtol=1e-5)
    assert texts(scp.pl.residuals(bulk, "gene_9").texts) == list(bulk.obs_names)


@pytest.mark.parametrize("design", ["~ group", "~ group + age"])
def test_residuals_of_a_count_model(adata, design):
    scp.pp.fit_nb(adata, method="glm", design=design)
    active = adata.obs["nb_size_factor"] > 0
    expected = np.column_stack([means(adata)[active, 9], layer(adata)[active, 9]])
    np.testing.assert_allclose(points(scp.pl.residuals(adata, "gene_9"), ""), expected)
    drawn = points(scp.pl.residuals(adata, "gene_9", against="age"), "")
    np.testing.assert_allclose(drawn[:, 0], adata.obs["age"][active])
    labels = scp.pl.gene_fit(adata, "gene_9").get_legend_handles_labels()[1]
    curves = {"baseline", "group[group_1]", "group[group_2]"}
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
    scp.pp.highly_variable_genes(adata, mask=np.arange(adata.n_vars) < 3)
    axes = [
        scp.pl.residual_variance(adata, n_labels=3),
        scp.pl.dispersion(adata, split=NOT_MATHEMATICS),
        scp.pl.gene_fit(adata, NOT_MATHEMATICS),
        scp.pl.residuals(adata, NOT_MATHEMATICS, against=NOT_MATHEMATICS),
    ]
    for ax in axes:
        ax.figure.canvas.draw()  # This is where mathematics would be parsed, and fail.
    assert {text.get_text() for text in axes[0].texts} == {NOT_MATHEMATICS, "twin"}
    assert all(NOT_MATHEMATICS in ax.get_title().splitlines() for ax in axes[1:])
    with pytest.raises(ValueError, match="var_names_make_unique"):
        scp.pl.gene_fit(adata, "twin")


def test_gene_symbols(adata):
    adata.var["symbol"] = adata.var_names.str.upper()
    adata.var.loc[["gene_1", "gene_2"], "symbol"] = "TWIN"
    scp.pp.fit_nb(adata)
    scp.pp.pearson_residuals(adata)
    for plot in (scp.pl.gene_fit, scp.pl.residuals):
        ax = plot(adata, "GENE_9", gene_symbols="symbol")
        assert ax.get_title().startswith("GENE_9")
        by_name = plot(adata, "gene_9").collections[0].get_offsets()
        np.testing.assert_array_equal(ax.collections[0].get_offsets(), by_name)
        with pytest.raises(ValueError, match="'gene_1' or 'gene_2'"):
            plot(adata, "TWIN", gene_symbols="symbol")
    names = texts(scp.pl.residual_variance(adata, n_labels=2).texts)
    symbols = texts(scp.pl.residual_variance(adata, n_labels=2, gene_symbols="symbol").texts)
    assert symbols == list(adata.var.loc[names, "symbol"])


def test_only_show_true_shows(adata, monkeypatch):
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(True))
    scp.pp.fit_nb(adata)
    scp.pp.pearson_residuals(adata)
    adata.uns["pca"] = {"variance": [3.0, 1.0], "noise_edge": 2.0, "n_signal": 1}
    ax = plt.subplots()[1]
    for plot, keywords in (
        (scp.pl.residual_variance, {"n_labels": 0}),
        (scp.pl.dispersion, {}),
        (scp.pl.gene_fit, {"gene": "gene_9"}),
        (scp.pl.residuals, {"gene": "gene_9"}),
        (spectrum, {}),
    ):
        for show in (None, False, True):
            shown.clear()
            assert plot(adata, ax=ax, show=show, **keywords) is ax
            assert len(shown) == bool(show)


def test_long_labels_keep_clear():
    rng, ax = np.random.default_rng(0), plt.subplots()[1]
    x, y = rng.normal(0, 2, 2000), rng.exponential(1, 2000)
    top, cloud = np.argsort(-y)[:10], ax.scatter(x, y, s=3)
    label_points(ax, x[top], y[top], [f"ENSG{at:011}" for at in top])
    boxes = [text.get_window_extent() for text in ax.texts]
    lines = [line.get_transform().transform_path(line.get_path()) for line in ax.lines]
    assert len(boxes) == 10
    assert not any(box.count_contains(ax.transData.transform(cloud.get_offsets())) for box in boxes)
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert not any(a.intersects_path(b, filled=False) for a, b in combinations(lines, 2))


def test_spectrum(adata):
    with pytest.raises(ValueError, match=r"no PCA.*scp\.pp\.pca"):
        spectrum(adata)
    adata.uns["pca"] = {"variance": np.array([9.0, 4.0, 1.4, 1.3])}
    with pytest.raises(ValueError, match=r"no noise edge.*scp\.pp\.pca"):
        spectrum(adata)
    adata.uns["pca"] |= {"noise_edge": 1.5, "n_signal": 2}
    ax = spectrum(adata, key="X_pca")
    np.testing.assert_array_equal(points(ax, "signal"), [[1, 9], [2, 4]])
    np.testing.assert_array_equal(points(ax, "noise"), [[3, 1.4], [4, 1.3]])
    assert set(ax.lines[0].get_ydata()) == {1.5}
    assert ax.get_title().endswith("2 of 4")
    adata.uns["own"] = adata.uns["pca"] | {"noise_edge": 1.0, "n_signal": 4}
    assert "n_comps" in spectrum(adata, key="obsm.own").get_title()


def test_plots_draw_into_a_subfigure(adata):
    bulk = adata[10:30].copy()  # so few that each sample is named
    scp.pp.recipe(bulk, n_top_genes=20, n_comps=2)
    figure = plt.figure(figsize=(20, 8), layout="constrained")
    axes = figure.subfigures(2)[1].subfigures(1).subplots(1, 5)
    scp.pl.residual_variance(bulk, n_labels=3, ax=axes[0])
    scp.pl.residuals(bulk, "gene_9", ax=axes[1])
    scp.pl.gene_fit(bulk, "gene_9", ax=axes[2])
    scp.pl.dispersion(bulk, ax=axes[3])
    scp.pl.spectrum(bulk, ax=axes[4])
    figure.canvas.draw()
    assert [len(ax.texts) for ax in axes] == [3, 20, 0, 0, 0]


@pytest.mark.parametrize("by", ["group", "age"])
def test_spectrum_shows_what_a_column_explains(adata, by):
    scp.pp.recipe(adata, n_comps=4)
    ax, active = spectrum(adata, by=by), adata.obs["area"] > 0
    scores, x = adata.obsm["X_pca"][active].astype(float), pd.get_dummies(adata.obs[[by]][active])
    x = np.column_stack([np.ones(len(x)), x.to_numpy(float)])
    errors = scores - x @ np.linalg.lstsq(x, scores)[0]
    heights = [bar.get_height() for bar in ax.figure.axes[1].patches]
    np.testing.assert_allclose(heights, 1 - errors.var(axis=0) / scores.var(axis=0), atol=1e-6)
