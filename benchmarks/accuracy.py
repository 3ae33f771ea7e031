"""How well each method's components keep the labelled types of real data apart."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from importlib.util import find_spec

import igraph
import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, balanced_accuracy_score
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import scpearson as scp

from .data import bare, real

N_CELLS, N_GENES, N_NEIGHBOURS = 2500, 2000, 15
RESOLUTIONS, N_SEEDS = np.geomspace(0.1, 3, 12), 3
LABELS = {
    "pbmc3k": "cell_type",
    "pbmc4k_10x": "label",
    "kang_ifnb": "seurat_annotations",
    "bladder_microwell": "label",
    "mop_10x": "label",
    "cellmix_9cell": "label",
    "deng_smartseq": "label",
    "visium_dlpfc151510": "layer",
    "her2st_h1": "label",
    "mob_st": "label",
    "merfish_poa": "label",
    # These four had no part in the choice of the defaults.
    "pancreas_2tech": "label",
    "worm_embryo": "label",
    "onek1k_40donors": "label",
    "pancreas_endocrine": "label",
}
Rows = Iterator[dict[str, str]]
Embeddings = dict[str, np.ndarray]
Case = tuple[Embeddings, np.ndarray]  # with each cell's label


def draw(name: str, n_cells: int | None, seed: int = 0) -> AnnData:
    """Random cells of a real set, with their types in ``obs["label"]``."""
    adata = real(name)
    adata.obs["label"] = adata.obs[LABELS[name]]
    return adata[np.random.default_rng(seed).permutation(adata.n_obs)[:n_cells]].copy()


def label_codes(adata: AnnData) -> np.ndarray:
    """Whole numbers in the order of the labels' names, and −1 for a cell without one."""
    return pd.factorize(adata.obs["label"], sort=True)[0]


def recipe_scores(adata: AnnData, **keywords: object) -> np.ndarray:
    scp.pp.recipe(adata := bare(adata), **keywords)
    return adata.obsm["X_pca"]


def log1p_scores(adata: AnnData) -> Embeddings:
    adata = AnnData(adata.X.copy())
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=min(N_GENES, adata.n_vars), subset=True)
    expression = adata.X.toarray()
    plain = sc.pp.pca(expression, n_comps=50)
    return {
        "log1p": plain,
        "log1p, 15": plain[:, :15],
        "scaled, 30": sc.pp.pca(sc.pp.scale(expression, max_value=10), n_comps=30),
        "cosine": normalize(plain),
    }


def _bipca(adata: AnnData) -> Embeddings:
    """BiPCA's own components, and those of its denoised counts after log1p, at its own rank.

    It fails on nearly empty cells and genes, so those cells stay at the origin. Its search for
    the variance function is cut down from the default, which takes many minutes a set.
    """
    from bipca import BiPCA

    counts = adata.X[:, adata.X.getnnz(axis=0) >= max(10, adata.n_obs / 100)]
    cells = counts.getnnz(axis=1) >= 10
    model = BiPCA(
        qits=11,
        n_subsamples=1,
        subsample_size=1000,
        backend="scipy",
        svd_backend="torch",
        verbose=0,
    ).fit(counts[cells].toarray().astype(np.float64))
    rank = int(model.mp_rank)
    scores = np.zeros((2, adata.n_obs, rank))
    scores[0, cells] = model.transform(counts=False)
    scores[1, cells] = PCA(rank, random_state=0).fit_transform(np.log1p(model.transform()))
    return {"BiPCA": scores[0], "BiPCA, log1p": scores[1]}


@cache
def _case(name: str, n_cells: int | None, seed: int) -> Case:
    """Shared between the suites. A set that has no more than `n_cells` is embedded once."""
    adata = draw(name, n_cells, seed)
    if n_cells is not None and adata.n_obs < n_cells:
        return _case(name, None, 0)
    embeddings = {
        **log1p_scores(adata),
        "scanpy": recipe_scores(adata, flavor="scanpy"),
        "seurat": recipe_scores(adata, flavor="seurat"),
        "denoise=False": recipe_scores(adata, denoise=False),
        "recommended": recipe_scores(adata),
    }
    return embeddings, label_codes(adata)


@cache
def _standard_case(name: str) -> Case:
    """Up to 2,500 cells. BiPCA, if it is installed, takes minutes a set and runs only here."""
    embeddings, labels = _case(name, N_CELLS, 0)
    return (_bipca(draw(name, N_CELLS)) if find_spec("bipca") else {}) | embeddings, labels


def neighbours(points: np.ndarray, n_neighbours: int = N_NEIGHBOURS) -> np.ndarray:
    return NearestNeighbors(n_neighbors=n_neighbours).fit(points).kneighbors(return_distance=False)


def vote_accuracy(points: np.ndarray, labels: np.ndarray) -> float:
    """The balanced accuracy of a vote among each labelled cell's labelled neighbours."""
    points, labels = points[labels >= 0], labels[labels >= 0]
    votes = np.eye(labels.max() + 1)[labels[neighbours(points)]].sum(axis=1)
    return balanced_accuracy_score(labels, votes.argmax(axis=1))


def cluster_accuracy(points: np.ndarray, labels: np.ndarray) -> float:
    """Leiden's adjusted Rand index on scanpy's graph: the best resolution's mean over seeds."""
    adata = AnnData(obsm={"points": points}, shape=(len(points), 0))
    sc.pp.neighbors(adata, n_neighbors=N_NEIGHBOURS, use_rep="points")
    # One graph for all runs: sc.tl.leiden would spend most of its time on building it again.
    edges = sparse.triu(adata.obsp["connectivities"]).tocoo()
    graph = igraph.Graph(len(points), np.c_[edges.row, edges.col])
    leiden = partial(graph.community_leiden, "modularity", edges.data.tolist(), n_iterations=2)

    def rand_index(resolution: float, seed: int) -> float:
        random.seed(seed)
        clusters = np.array(leiden(resolution=resolution).membership)
        return adjusted_rand_score(labels[labels >= 0], clusters[labels >= 0])

    return max(np.mean([rand_index(r, seed) for seed in range(N_SEEDS)]) for r in RESOLUTIONS)


def marked(scores: Mapping[str, float]) -> dict[str, str]:
    """Three decimals, with the highest in bold."""
    texts = {name: f"{score:.3f}" for name, score in scores.items()}
    best = max(texts.values(), key=float)
    return {name: f"**{text}**" if text == best else text for name, text in texts.items()}


def _table(
    score: Callable[[np.ndarray, np.ndarray], float], cases: Callable[[str], Sequence[Case]]
) -> Rows:
    means = []
    for name in LABELS:
        draws = cases(name)
        scores = [{k: score(z, labels) for k, z in found.items()} for found, labels in draws]
        means.append(pd.DataFrame(scores).mean())
        yield {"Data": name, "Cells": f"{len(draws[0][1]):,}", **marked(means[-1])}
    yield {"Data": "**mean**", "Cells": "", **marked(pd.DataFrame(means).mean())}


def label_votes() -> Rows:
    """Votes on all cells."""
    return _table(vote_accuracy, lambda name: [_case(name, None, 0)])


def clusters() -> Rows:
    """Leiden clusters on up to 2,500 cells."""
    return _table(cluster_accuracy, lambda name: [_standard_case(name)])


def votes_on_2500_cells() -> Rows:
    return _table(vote_accuracy, lambda name: [_standard_case(name)])


def votes_on_300_cells() -> Rows:
    """The mean of three draws."""
    return _table(vote_accuracy, lambda name: [_case(name, 300, seed) for seed in range(3)])
