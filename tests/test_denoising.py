import numpy as np
import pytest
from anndata import AnnData
from scipy import sparse
from scipy.spatial.distance import cdist, pdist

import scpearson as scp
from scpearson.datasets import simulate


def scores(adata, **keywords):
    scp.pp.recipe(adata := adata.copy(), **keywords)
    return adata.obsm["X_pca"]


def n_signal(adata, **keywords):
    scp.pp.recipe(adata, **keywords)
    return adata.uns["pca"]["n_signal"]


def neighbours(points, n_neighbours=15):
    return cdist(points, points).argsort(axis=1)[:, 1 : n_neighbours + 1]


def purity(points, adata):
    groups = adata.obs["group"].cat.codes.to_numpy()
    return (groups[neighbours(points)] == groups[:, None]).mean()


def cohesion(points, is_rare):
    nearest = cdist(points[is_rare], points).argsort(axis=1)[:, 1 : is_rare.sum()]
    return is_rare[nearest].mean()


def from_counts(counts):
    return AnnData(sparse.csr_matrix(counts, dtype=np.float32))


@pytest.mark.parametrize(
    ("n_cells", "n_genes", "keywords"),
    [
        pytest.param(4000, 3000, {"depth_spread": 0.8}, id="selected genes, uneven depth"),
        pytest.param(4000, 600, {"depth": 600, "phi": 0.3}, id="overdispersed"),
        pytest.param(300, 3000, {}, id="fewer cells than genes"),
        pytest.param(150, 3000, {"depth": 1e6, "phi": 1}, id="read counts"),
    ],
)
def test_noise_has_next_to_no_signal_and_distinct_scores(n_cells, n_genes, keywords):
    adata = simulate(n_cells, n_genes, rng=0, **keywords)
    assert n_signal(adata) <= 3
    assert np.isfinite(adata.obsm["X_pca"]).all()
    assert pdist(adata.obsm["X_pca"]).min() > 0


@pytest.mark.parametrize("n_comps", [10, 20, 50, 100])
def test_ten_types_have_nine_components(n_comps):
    assert abs(n_signal(simulate(800, 1500, n_groups=10, rng=0), n_comps=n_comps) - 9) <= 2


@pytest.mark.filterwarnings("ignore:.*n_comps")
def test_signal_may_fill_every_component():
    adata = simulate(800, 1500, n_groups=20, marker_fraction=0.1, rng=0)
    assert n_signal(adata, n_comps=10) == 10
    assert purity(adata.obsm["X_pca"], adata) > 0.85


def test_only_the_scores_change():
    exact = simulate(300, 500, n_groups=3, rng=0)
    denoised = exact.copy()
    assert n_signal(exact, denoise=False) == n_signal(denoised)
    np.testing.assert_array_equal(denoised.varm["PCs"], exact.varm["PCs"])
    variance = denoised.uns["pca"]["variance"]
    np.testing.assert_allclose(exact.obsm["X_pca"].var(axis=0, ddof=1), variance, rtol=1e-4)
    assert denoised.obsm["X_pca"].shape == exact.obsm["X_pca"].shape
    assert denoised.obsm["X_pca"].dtype == np.float32
    assert not np.allclose(denoised.obsm["X_pca"], exact.obsm["X_pca"], atol=0.1)


@pytest.mark.parametrize("depth", [2000, 2e6], ids=["UMIs", "reads"])
def test_a_type_stays_in_place_at_a_quarter_of_its_depth(depth):
    adata = simulate(1500, 1000, n_groups=4, depth=depth, marker_fraction=0.1, rng=0)
    is_type = (adata.obs["group"] == "group_0").to_numpy()
    thinned = is_type & (np.arange(adata.n_obs) % 2 == 0)
    shares = np.where(thinned, 0.25, 1)[:, None]
    counts = np.random.default_rng(0).binomial(adata.X.toarray().astype(np.int64), shares)
    points = scores(from_counts(counts))
    full, quarter = points[is_type & ~thinned].mean(axis=0), points[thinned].mean(axis=0)
    assert np.linalg.norm(quarter - full) <= 0.15 * np.linalg.norm(full)


def test_types_of_unequal_depth_stay_in_place_too():
    """Their residuals have a mean far from 0, and that mean falls with depth as well."""
    adata = simulate(1500, 1000, n_groups=2, depth=8000, marker_fraction=0.1, rng=0)
    is_deep = (adata.obs["group"] == "group_0").to_numpy()
    thinned = is_deep & (np.arange(adata.n_obs) % 4 == 0)
    shares = np.select([thinned, is_deep], [0.25, 1], 0.1)[:, None]
    counts = np.random.default_rng(0).binomial(adata.X.toarray().astype(np.int64), shares)
    points = scores(from_counts(counts))
    full, quarter = points[is_deep & ~thinned].mean(axis=0), points[thinned].mean(axis=0)
    assert np.linalg.norm(quarter - full) <= 0.15 * np.linalg.norm(full - points.mean(axis=0))


def test_extra_components_cost_next_to_nothing():
    adata = simulate(800, 2000, n_groups=6, marker_fraction=0.02, depth=1000, rng=0)
    few, many = (purity(scores(adata, n_comps=n_comps), adata) for n_comps in (20, 100))
    assert many >= few - 0.02
    assert many >= purity(scores(adata, n_comps=100, denoise=False), adata) + 0.1


@pytest.mark.parametrize("n_rare", [5, 20])
def test_a_rare_type_stays_together(n_rare):
    proportions = [(1000 - n_rare) / 4] * 4 + [n_rare]
    adata = simulate(1000, 3000, proportions=proportions, log_fold_change=1.5, rng=0)
    is_rare = (adata.obs["group"] == "group_4").to_numpy()
    theirs = cohesion(scores(adata, flavor="scanpy"), is_rare)
    assert cohesion(scores(adata), is_rare) >= max(theirs, 0.9)


@pytest.mark.parametrize("n_cells", [300, 3000])
def test_five_cells_with_ten_markers_stay_together(n_cells):
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.3, (n_cells, 4000))
    counts[:, :10] = 0
    counts[:5, :10] = rng.poisson(20, (5, 10))
    assert cohesion(scores(from_counts(counts)), np.arange(n_cells) < 5) == 1


def test_neighbours_on_a_trajectory_are_twice_as_close_in_time():
    rng = np.random.default_rng(0)
    time, base = rng.random((2000, 1)), rng.lognormal(0, 1.5, 4000)
    effects = (rng.random(4000) < 0.1) * rng.normal(size=4000)
    rates = base / base.sum() * np.exp(effects * np.exp(-((time - rng.random(4000)) ** 2) / 0.08))
    means = 1500 * rng.lognormal(0, 0.4, (2000, 1)) * rates
    adata = from_counts(rng.negative_binomial(10, 10 / (10 + means)))
    denoised, exact = (
        np.abs(time[neighbours(scores(adata, denoise=denoise)), 0] - time).mean()
        for denoise in (True, False)
    )
    assert denoised <= exact / 2


def test_a_panel_of_30_genes_loses_nothing():
    adata = simulate(1000, 30, n_groups=4, depth=200, marker_fraction=0.4, rng=0)
    assert purity(scores(adata), adata) >= purity(scores(adata, denoise=False), adata) - 0.01


@pytest.mark.filterwarnings("ignore:.*(empty|no counts)")
def test_an_empty_cell_lies_at_the_origin_and_moves_no_other():
    counts = simulate(200, 300, n_groups=3, rng=0).X.toarray()
    points = scores(from_counts(np.r_[counts, np.zeros((1, 300))]))
    assert not points[-1].any()
    np.testing.assert_allclose(pdist(points[:-1]), pdist(scores(from_counts(counts))), rtol=0.01)


def test_the_order_of_cells_and_the_unit_of_size_factors_do_not_matter():
    adata = simulate(200, 300, n_groups=3, rng=0)
    depth = np.asarray(adata.X.sum(axis=1)).ravel()
    reversed_ = scores(adata[::-1], size_factors=depth[::-1] / 1000)
    np.testing.assert_allclose(pdist(reversed_[::-1]), pdist(scores(adata)), rtol=1e-3)


def test_signal_ends_at_the_rank():
    few = scp.datasets.simulate(20, 500, n_groups=3, rng=0)
    scp.pp.recipe(adata := AnnData(np.tile(few.X.toarray(), (10, 1))))
    assert adata.uns["pca"]["n_signal"] <= 19


def noise(n_cells, n_genes, depth, spread=0.4, phi=0.0):
    """Without a panel's few genes, most have next to no counts, as in real data."""
    rng = np.random.default_rng(0)
    shares = rng.lognormal(0, 2 if n_genes > 500 else 1.5, n_genes)
    means = depth * rng.lognormal(0, spread, (n_cells, 1)) * shares / shares.sum()
    return rng.poisson(means * rng.gamma(1 / phi, phi, means.shape) if phi else means)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param((100, 12_000, 2000), id="few cells"),
        pytest.param((300, 12_000, 200), id="shallow"),
        pytest.param((200, 8000, 1e5, 0.8), id="deep and uneven"),
        pytest.param((100, 8000, 1e5, 0.8, 0.5), id="deep, uneven and overdispersed"),
        pytest.param((3000, 20, 200, 0, 0.1), id="a small panel"),
        pytest.param((100, 500, 2000, 0.8, 0.5), id="a large panel"),
    ],
)
def test_noise_in_few_cells_or_genes_is_not_signal(case):
    assert n_signal(adata := from_counts(noise(*case))) <= 2
    assert adata.uns["pca"]["denoise"]["signal_share"][2:].max() <= 0.25


def test_noise_is_not_signal_in_batches_or_reads():
    counts = noise(200, 12_000, 2000)
    adata = from_counts(counts)
    adata.obs["batch"] = ["a", "b"] * 100
    assert n_signal(adata, batch="batch") <= 2
    reads = from_counts(np.random.default_rng(0).gamma(counts, 25).round())
    assert n_signal(reads, amplification=50, theta=10) <= 2


@pytest.mark.parametrize(("n_cells", "n_genes", "depth"), [(100, 8000, 4000), (2000, 40, 500)])
def test_six_types_have_five_components_in_few_cells_or_genes(n_cells, n_genes, depth):
    share = 0.5 if n_genes < 100 else 0.1
    adata = simulate(n_cells, n_genes, n_groups=6, depth=depth, marker_fraction=share, rng=0)
    assert abs(n_signal(adata) - 5) <= 2


def test_stray_cells_do_not_hide_types():
    counts, rng = simulate(300, 5000, n_groups=5, rng=0).X.toarray(), np.random.default_rng(0)
    counts[:3] = rng.permuted(counts[:3], axis=1)
    assert 4 <= n_signal(from_counts(counts)) <= 8
