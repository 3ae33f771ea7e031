"""How well each recipe's PCs keep cell types apart."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import NearestNeighbors

import scpearson as scp

from .data import bare, real

N_GENES, N_COMPONENTS, N_NEIGHBOURS = 2000, 30, 15
_LABELS = {
    "pbmc3k": "cell_type",
    "kang_ifnb": "seurat_annotations",
    "cellbench_5cl_celseq2": "cell_line",
    "visium_dlpfc151510": "layer",
}
Cases = Iterator[tuple[str, list[AnnData]]]


def _labelled(adata: AnnData, column: str) -> AnnData:
    adata.obs["label"] = adata.obs[column]
    return adata


def real_cases() -> Cases:
    """Whole sets, and five random draws of fewer cells."""
    for name, column in _LABELS.items():
        adata = _labelled(real(name), column)
        yield f"{name}, {adata.n_obs:,}", [adata]
        for n_cells in (1000, 300):
            if 2 * n_cells < adata.n_obs:
                draws = (np.random.default_rng(seed).permutation(adata.n_obs) for seed in range(5))
                yield f"{name}, {n_cells:,}", [adata[draw[:n_cells]].copy() for draw in draws]


def simulated_cases() -> Cases:
    """Five common types and a rare one: 1% of the cells, but at least 15."""
    for n_cells, n_draws in ((300, 5), (1000, 5), (3000, 3), (10_000, 2), (100_000, 1)):
        rare = max(0.01, 15 / n_cells)
        simulate = partial(
            scp.datasets.simulate,
            n_cells,
            5000,
            proportions=[(1 - rare) / 5] * 5 + [rare],
            depth=1500,
            marker_fraction=0.02,
        )
        draws = [_labelled(simulate(rng=seed), "group") for seed in range(n_draws)]
        yield f"simulated, {n_cells:,}", draws


def _log1p(adata: AnnData) -> None:
    adata.X = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=min(N_GENES, adata.n_vars))
    sc.pp.pca(adata, n_comps=N_COMPONENTS)


_recipe = partial(scp.pp.recipe, n_top_genes=N_GENES, n_comps=N_COMPONENTS)
RECIPES = {
    "log1p": _log1p,
    **{flavor: partial(_recipe, flavor=flavor) for flavor in ("scanpy", "seurat", "recommended")},
}


def score(recipe: Callable[[AnnData], None], adata: AnnData) -> float:
    """The balanced accuracy of a vote among each labelled cell's labelled neighbours."""
    recipe(adata := bare(adata))
    labels = pd.factorize(adata.obs["label"])[0]
    points, labels = adata.obsm["X_pca"][labels >= 0], labels[labels >= 0]
    neighbours = NearestNeighbors(n_neighbors=N_NEIGHBOURS).fit(points).kneighbors()[1]
    votes = np.eye(labels.max() + 1)[labels[neighbours]].sum(axis=1)
    return balanced_accuracy_score(labels, votes.argmax(axis=1))


def label_votes(
    recipes: dict[str, Callable[[AnnData], None]] = RECIPES,
) -> Iterator[dict[str, str]]:
    for kind, cases in (("real", real_cases()), ("simulated", simulated_cases())):
        table = pd.DataFrame.from_dict(
            {
                case: {name: np.mean([score(r, a) for a in draws]) for name, r in recipes.items()}
                for case, draws in cases
            },
            orient="index",
        )
        table.loc[f"**mean of {kind}**"] = table.mean()
        for case, scores in table.round(3).iterrows():
            marked = {
                k: f"**{v:.3f}**" if v == scores.max() else f"{v:.3f}" for k, v in scores.items()
            }
            yield {"Data, cells": str(case), **marked}
