"""The cases that denoising is meant for, and those that it could harm."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

import scpearson as scp

from .accuracy import (
    N_CELLS,
    Rows,
    draw,
    label_codes,
    log1p_scores,
    neighbours,
    recipe_scores,
    vote_accuracy,
)
from .data import bare

_METHODS = {
    "scanpy": {"flavor": "scanpy"},
    "denoise=False": {"denoise": False},
    "recommended": {},
}
_RARE_SIZES = 5, 10, 20
Results = Iterator[tuple[str, dict[str, float]]]


def _embed(adata: AnnData, **keywords: object) -> dict[str, np.ndarray]:
    scores = {name: recipe_scores(adata, **method, **keywords) for name, method in _METHODS.items()}
    scp.pp.recipe(adata := bare(adata), **keywords)
    scp.pp.pca(adata, clip=20)
    return scores | {"clip=20": adata.obsm["X_pca"]}


def _mean(results: list[dict[str, float]]) -> dict[str, float]:
    return pd.DataFrame(results).mean().to_dict()


def _quarter_depth() -> Results:
    """Thin half of one type, and see how far the centre of those same cells moves.

    The two PCAs have different axes, so the cells that were left alone align them.
    """
    for name, label in (
        ("pbmc3k", "CD14 Monocytes"),
        ("kang_ifnb", "CD4 Naive T"),
        ("bladder_microwell", "2"),
        ("deng_smartseq", "earlyblast"),
    ):
        adata, rng = draw(name, N_CELLS), np.random.default_rng(0)
        thinned = (adata.obs["label"] == label).to_numpy() & (rng.random(adata.n_obs) < 0.5)
        before = _embed(adata)
        shares = np.repeat(np.where(thinned, 0.25, 1), np.diff(adata.X.indptr))
        adata.X.data[:] = rng.binomial(adata.X.data.astype(np.int64), shares)
        adata.X.eliminate_zeros()
        moves = {}
        for method, after in _embed(adata).items():
            rotation = np.linalg.lstsq(after[~thinned], before[method][~thinned])[0]
            old, new = before[method][thinned].mean(axis=0), after[thinned].mean(axis=0) @ rotation
            moves[method] = np.linalg.norm(new - old) / np.linalg.norm(old)
        yield f"{name}, {label}", moves


def _many_components() -> Results:
    for name in ("pbmc3k", "pbmc4k_10x", "kang_ifnb"):
        losses = []
        for seed in range(3):
            adata = draw(name, 800, seed)
            few, many, labels = (
                _embed(adata, n_comps=20),
                _embed(adata, n_comps=100),
                label_codes(adata),
            )
            losses.append(
                {k: vote_accuracy(few[k], labels) - vote_accuracy(many[k], labels) for k in few}
            )
        yield f"{name}, 800 cells", _mean(losses)


def _cohesion(adata: AnnData, n_rare: int, is_rare: np.ndarray) -> dict[str, float]:
    """The share of a rare cell's nearest neighbours, as many as it has fellows, that are rare."""
    return {k: is_rare[neighbours(z, n_rare - 1)[is_rare]].mean() for k, z in _embed(adata).items()}


def _cut_down(adata: AnnData, label: str) -> dict[str, float]:
    is_type = (adata.obs["label"] == label).to_numpy()
    kept = {n_rare: ~is_type | (np.cumsum(is_type) <= n_rare) for n_rare in _RARE_SIZES}
    return _mean([_cohesion(adata[k].copy(), n_rare, is_type[k]) for n_rare, k in kept.items()])


def _rare_types() -> Results:
    for n_cells in (300, 3000):
        counts = np.random.default_rng(0).poisson(0.3, (n_cells, 4000))
        counts[:, :10] = 0
        counts[:5, :10] = np.random.default_rng(1).poisson(20, (5, 10))
        adata = AnnData(sparse.csr_matrix(counts, dtype=np.float32))
        yield f"5 of {n_cells:,} cells, 10 markers", _cohesion(adata, 5, np.arange(n_cells) < 5)
    for strength, log_fold_change in (("strong", 2), ("weak", 1)):
        for n_rare in _RARE_SIZES:
            results = []
            for seed in range(3):
                adata = scp.datasets.simulate(
                    2000,
                    4000,
                    proportions=[(2000 - n_rare) / 5] * 5 + [n_rare],
                    marker_fraction=0.02,
                    log_fold_change=log_fold_change,
                    rng=seed,
                )
                is_rare = (adata.obs["group"] == "group_5").to_numpy()
                results.append(_cohesion(adata, n_rare, is_rare))
            yield f"{n_rare} of 2,000 cells, {strength} markers", _mean(results)
    for name, label in (
        ("pbmc3k", "Dendritic"),
        ("kang_ifnb", "NK"),
        ("bladder_microwell", "6"),
        ("merfish_poa", "Astrocyte"),
    ):
        yield f"{name}, {label} cut to 5, 10 and 20", _cut_down(draw(name, N_CELLS), label)
    for name in ("pbmc3k", "pbmc4k_10x", "kang_ifnb", "bladder_microwell", "mop_10x"):
        adata = draw(name, N_CELLS)
        sizes = adata.obs["label"].value_counts()
        results = [_cut_down(adata, label) for label in sizes[sizes >= 20].index[-4:]]
        yield f"{name}, its four smallest types cut so", _mean(results)


def _trajectories() -> Results:
    """A tenth of the genes change with time: each peaks once, or each rises or falls."""
    n_genes = 4000
    for shape, n_cells in (("peaks", 2000), ("peaks", 800), ("one gradient", 2000)):
        rng = np.random.default_rng(0)
        time, base = rng.random((n_cells, 1)), rng.lognormal(0, 1.5, n_genes)
        peaks = np.exp(-((time - rng.random(n_genes)) ** 2) / 0.08)
        effects = (rng.random(n_genes) < 0.1) * rng.normal(size=n_genes)
        rates = base / base.sum() * np.exp(effects * (peaks if shape == "peaks" else time - 0.5))
        means = 1500 * rng.lognormal(0, 0.4, (n_cells, 1)) * rates
        counts = rng.negative_binomial(10, 10 / (10 + means))
        embeddings = _embed(AnnData(sparse.csr_matrix(counts, dtype=np.float32)))
        gaps = {k: np.abs(time[neighbours(z), 0] - time).mean() for k, z in embeddings.items()}
        yield f"{shape}, {n_cells:,} cells", {k: v / gaps["denoise=False"] for k, v in gaps.items()}


def special_cases() -> Rows:
    for measure, results in {
        "move at a quarter of the depth, over the norm (lower is better)": _quarter_depth(),
        "votes lost with 100 components in place of 20 (lower is better)": _many_components(),
        "a rare type's neighbours of that type (higher is better)": _rare_types(),
        "neighbours' gap in time, over that of exact scores (lower is better)": _trajectories(),
    }.items():
        for index, (case, values) in enumerate(results):
            texts = {method: f"{value:.3f}" for method, value in values.items()}
            yield {"Measure": "" if index else measure, "Case": case, **texts}


def signal_components() -> Rows:
    """``n_signal`` against the truth, which is one less than the number of types."""
    for case, n_cells, n_genes, keywords in (
        ("noise", 4000, 2000, {}),
        ("noise, uneven depth", 4000, 10_000, {"depth_spread": 0.8}),
        ("noise, deep, φ = 0.5", 4000, 5000, {"depth": 10_000, "phi": 0.5}),
        ("noise", 300, 5000, {}),
        ("noise, deep, uneven depth", 300, 5000, {"depth": 20_000, "depth_spread": 0.8}),
        ("noise, read counts", 200, 8000, {"depth": 1e6, "phi": 1}),
        ("noise, a panel", 2000, 30, {"depth": 200}),
        ("10 types", 4000, 5000, {"n_groups": 10}),
        ("10 types", 500, 5000, {"n_groups": 10}),
        ("40 types", 4000, 5000, {"n_groups": 40}),
    ):
        adata = scp.datasets.simulate(n_cells, n_genes, rng=0, **keywords)
        row = {"Case": case, "Cells × genes": f"{n_cells:,} × {n_genes:,}"}
        row["Truth"] = str(keywords.get("n_groups", 1) - 1)
        for n_comps in (10, 20, 50, 100):
            scp.pp.recipe(result := bare(adata), n_comps=n_comps)
            row[f"n_comps={n_comps}"] = str(result.uns["pca"]["n_signal"])
        yield row


def real_trajectories() -> Rows:
    """The mean gap between neighbours along the truth, over that between random cells."""
    for name, column in (
        ("pancreas_endocrine", "stage"),
        ("worm_embryo", "time"),
        ("cellmix_9cell", "label"),
    ):
        adata = draw(name, None)
        adata = adata[adata.obs[column].notna()].copy()
        truth = adata.obs[column]
        if name == "cellmix_9cell":  # A label gives the number of cells from each of three lines.
            truth = truth.astype(str).str.extractall(r"(\d+)")[0].unstack().loc[truth.index]
        truth = truth.to_numpy(float).reshape(adata.n_obs, -1)
        chance = np.linalg.norm(truth - np.roll(truth, 1, axis=0), axis=1).mean()
        gaps = {
            method: np.linalg.norm(truth[neighbours(points)] - truth[:, None], axis=2).mean()
            for method, points in (log1p_scores(adata) | _embed(adata)).items()
        }
        yield {"Data": name, **{method: f"{gap / chance:.3f}" for method, gap in gaps.items()}}
