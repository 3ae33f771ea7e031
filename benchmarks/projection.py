"""Label transfer between samples and onto panels, and how well new types are noticed."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

import scpearson as scp

from .accuracy import N_NEIGHBOURS, Rows, draw
from .data import bare
from .integration import LEAST_CELLS, study

N_PANEL_GENES, UNKNOWN = 300, 1.5


def _fitted(adata: AnnData) -> AnnData:
    scp.pp.recipe(adata := bare(adata))
    return adata


def _errors(points: np.ndarray, query: AnnData, reference: AnnData) -> float:
    """The share of wrong votes, among cells of the types that the reference has."""
    labels, truth = (each.obs["label"].astype(str) for each in (reference, query))
    known = (truth.map(labels.value_counts()) >= LEAST_CELLS).to_numpy()
    voters = KNeighborsClassifier(N_NEIGHBOURS).fit(reference.obsm["X_pca"], labels)
    return 1 - voters.score(points[known], truth[known])


def _pairs(name: str) -> Iterator[tuple[AnnData, AnnData]]:
    """Each batch as the query of each other."""
    adata = study(name)
    adata = adata[adata.obs["label"].notna()]
    parts = [adata[adata.obs["batch"] == each].copy() for each in adata.obs["batch"].unique()]
    for reference in map(_fitted, parts):
        others = (each for each in parts if each.obs_names[0] != reference.obs_names[0])
        yield from ((query, reference) for query in others)


def _halves(name: str) -> tuple[AnnData, AnnData]:
    adata = draw(name, 6000)
    return adata[1::2].copy(), adata[::2].copy()


def label_transfer() -> Rows:
    for name in ("pancreas_2tech", "kang_ifnb", "blood"):
        errors = []
        for query, reference in _pairs(name):
            panel = reference.var_names[reference.var["highly_variable_rank"] < N_PANEL_GENES]
            refitted = _fitted(reference[:, panel].copy())
            cases = {
                "Plain": (query, reference, False),
                "`integrate`": (query, reference, True),
                "Panel": (query[:, panel], reference, True),
                "Panel, reference refitted": (query[:, panel], refitted, True),
            }
            errors.append(
                {
                    case: _errors(scp.tl.project(q, r, integrate=own, out=True), q, r)
                    for case, (q, r, own) in cases.items()
                }
            )
        yield {"Study": name, **pd.DataFrame(errors).mean().map("{:.1%}".format)}


def ingest() -> Rows:
    query, reference = _halves("pbmc3k")
    reference = _fitted(reference)
    ours = scp.tl.project(query, reference, out=True)
    for adata in (query, reference):
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
    sc.pp.neighbors(reference)
    theirs = sc.tl.ingest(query, reference, embedding_method="pca", inplace=False).obsm["X_pca"]
    for name, points in (("`scp.tl.project`", ours), ("`sc.tl.ingest`", theirs)):
        yield {"Method": name, "Wrong labels": f"{_errors(points, query, reference):.0%}"}


def _novelty(query: AnnData, reference: AnnData, integrate: bool = False) -> np.ndarray:
    scp.tl.project(query := bare(query), reference, integrate=integrate)
    return query.obs["novelty"].to_numpy()


def novelty() -> Rows:
    for name, close in (("pbmc3k", ("NK", "FCGR3A Monocytes")), ("kang_ifnb", ("NK", "CD16 Mono"))):
        query, whole = _halves(name)
        found = {}
        for label in query.obs["label"].unique():
            reference = _fitted(whole[whole.obs["label"] != label].copy())
            is_new = (query.obs["label"] == label).to_numpy()
            plain, own = (_novelty(query, reference, each) for each in (False, True))
            found[label] = {
                "AUC": roc_auc_score(is_new, plain),
                "AUC, `integrate`": roc_auc_score(is_new, own),
                f"Above {UNKNOWN}": np.mean(plain[is_new] > UNKNOWN),
            }
        table = pd.DataFrame(found).T
        rows = {
            "each type left out": table.mean(),
            **{f"{k} left out": table.loc[k] for k in close},
        }
        thinned, reference = query.copy(), _fitted(whole)
        thinned.X.data[:] = np.random.default_rng(0).binomial(thinned.X.data.astype(int), 0.25)
        plain, shallow = _novelty(query, reference), _novelty(thinned, reference)
        auc = roc_auc_score(np.repeat([0, 1], query.n_obs), np.r_[plain, shallow])
        rows["known cells"] = pd.Series({f"Above {UNKNOWN}": np.mean(plain > UNKNOWN)})
        rows["a quarter of the depth"] = pd.Series({"AUC": auc})
        for case, values in rows.items():
            yield {"Data": name, "Case": case, **values.map("{:.2f}".format)}
