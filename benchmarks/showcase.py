"""The README's figure, and label transfer beside scanpy's."""

from pathlib import Path

import matplotlib.pyplot as plt
import scanpy as sc
from anndata import AnnData
from sklearn.neighbors import KNeighborsClassifier

import scpearson as scp

from .accuracy import N_CELLS, Rows, draw, label_codes, log1p_scores, recipe_scores, vote_accuracy

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "umaps.png"


def umaps() -> Rows:
    adata = draw("kang_ifnb", N_CELLS)
    embeddings = {"log1p": log1p_scores(adata)["log1p"], "scpearson": recipe_scores(adata)}
    panels = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")[1]
    for ax, (name, scores) in zip(panels, embeddings.items(), strict=True):
        shown = AnnData(obs=adata.obs, obsm={"points": scores})
        sc.pp.neighbors(shown, use_rep="points")
        sc.tl.umap(shown)
        votes = f"{vote_accuracy(scores, label_codes(adata)):.0%}"
        title = f"{name}: a vote of neighbours is {votes} right"
        legend = "right margin" if ax is panels[-1] else None
        sc.pl.umap(
            shown,
            color="label",
            title=title,
            legend_loc=legend,
            size=14,
            ax=ax,
            show=False,
        )
        yield {"Method": name, "Votes": votes}
    plt.savefig(FIGURE, dpi=90)


def label_transfer() -> Rows:
    adata = draw("pbmc3k", None)
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    reference, query = adata[::2].copy(), adata[1::2].copy()
    scp.pp.recipe(reference, use="counts")
    sc.pp.neighbors(reference)
    voters = KNeighborsClassifier(15).fit(reference.obsm["X_pca"], reference.obs["label"])
    ingested = sc.tl.ingest(query, reference, embedding_method="pca", inplace=False)
    for name, scores in (
        ("`scp.tl.project`", scp.tl.project(query, reference, use="counts", out=True)),
        ("`sc.tl.ingest`", ingested.obsm["X_pca"]),
    ):
        yield {"Method": name, "Labels right": f"{voters.score(scores, query.obs['label']):.0%}"}
