"""The README's figure."""

from pathlib import Path

import matplotlib.pyplot as plt
import scanpy as sc
from anndata import AnnData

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
