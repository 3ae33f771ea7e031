"""How well each method joins the batches of real studies, and keeps their types apart."""

import warnings
from collections.abc import Callable
from functools import cache, partial

import anndata
import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import NearestNeighbors

import scpearson as scp

from .accuracy import (
    N_GENES,
    N_NEIGHBOURS,
    Rows,
    cluster_accuracy,
    label_codes,
    marked,
    neighbours,
    recipe_scores,
    vote_accuracy,
)
from .data import bare, real

N_CELLS, LEAST_CELLS = 4000, 8
COLUMNS = {  # of batches and of types
    "pancreas_2tech": ("batch", "label"),
    "worm_embryo": ("batch", "label"),
    "kang_ifnb": ("condition", "seurat_annotations"),
    "cellbench_5cl_celseq2": ("batch", "cell_line"),
    "cellmix_9cell": ("batch", "label"),
    "onek1k_40donors": ("batch", "label"),
}
PLANTED = {"pbmc3k": "cell_type", "bladder_microwell": "label", "pancreas_endocrine": "label"}
BLOOD = {"pbmc3k": "cell_type", "pbmc4k_10x": "label", "kang_ifnb": "seurat_annotations"}
COARSE_TYPES = {
    "CD4 T": ["CD4 T", "T_CD4", "CD4 Memory T", "CD4 Naive T", "T activated"],
    "CD8 T": ["CD8 T", "T_CD8"],
    "NK": ["NK"],
    "B": ["B", "B Activated"],
    "myeloid": [
        "CD14 Monocytes",
        "FCGR3A Monocytes",
        "Dendritic",
        "MNP",
        "CD14 Mono",
        "CD16 Mono",
        "DC",
    ],
}
SKEWED = ", skewed"
TWELVE = [name + suffix for name in COLUMNS for suffix in ("", SKEWED)]
STRONG = [
    name + suffix
    for name in ("blood", *(f"planted {name}" for name in PLANTED))
    for suffix in ("", SKEWED)
]


def _study(adata: AnnData, batches: object, labels: object) -> AnnData:
    obs = pd.DataFrame({"batch": np.asarray(batches), "label": np.asarray(labels)})
    obs = obs.astype({"batch": str}).astype("category").set_axis(obs.index.astype(str))
    return AnnData(adata.X, obs=obs, var=adata.var[[]])


def _drawn(adata: AnnData, n_cells: int = N_CELLS) -> AnnData:
    return adata[np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:n_cells])].copy()


def blood() -> AnnData:
    """Three laboratories' or chemistries' blood cells, on their shared genes, in five types."""
    coarse = {fine: name for name, types in COARSE_TYPES.items() for fine in types}
    parts = []
    for name, column in BLOOD.items():
        adata = real(name)
        if "condition" in adata.obs:
            adata = _drawn(adata[adata.obs["condition"] == "control"], 2500)
        adata.var_names_make_unique()
        parts.append(_study(adata, [name] * adata.n_obs, adata.obs[column].astype(str).map(coarse)))
    joined = anndata.concat(parts, index_unique="-")
    return _study(joined, joined.obs["batch"], joined.obs["label"])


def with_factors(
    adata: AnnData, types: str, n_batches: int = 3, spread: float = 0.8, own: float = 0.3
) -> AnnData:
    """Random batches, thinned by log-normal factors for each gene.

    The log factors of a batch have the deviation `spread`, and each type adds its `own` to them.
    ``varm["planted"]`` holds the part that the types share.
    """
    rng = np.random.default_rng(0)
    batches = rng.integers(n_batches, size=adata.n_obs)
    adata = _study(adata.copy(), batches, adata.obs[types])
    labels, counts = label_codes(adata), adata.X
    shared = spread * rng.standard_normal((n_batches, 1, adata.n_vars))
    logs = shared + own * rng.standard_normal((n_batches, labels.max() + 1, adata.n_vars))
    kept = np.exp(logs - logs.max(axis=(0, 1)))
    rows = np.repeat(np.arange(adata.n_obs), np.diff(counts.indptr))
    shares = kept[batches[rows], labels[rows], counts.indices]
    counts.data[:] = rng.binomial(counts.data.astype(np.int64), shares)
    counts.eliminate_zeros()
    adata.varm["planted"] = np.exp(shared[:, 0].T)
    return adata


def skewed(adata: AnnData, seed: int = 0) -> AnnData:
    """Each batch loses every third type, and keeps 100%, 50% or 15% of each of the others."""
    rng, labels = np.random.default_rng(seed), label_codes(adata)
    batches = pd.factorize(adata.obs["batch"], sort=True)[0]
    ranks = np.argsort(np.argsort(-np.bincount(labels[labels >= 0]), kind="stable"))
    shares = rng.choice([1, 0.5, 0.15], (batches.max() + 1, len(ranks)))
    shares[(np.arange(len(shares))[:, None] - ranks) % 3 == 0] = 0
    return adata[(labels >= 0) & (rng.random(adata.n_obs) < shares[batches, labels])].copy()


def study(name: str) -> AnnData:
    """Counts with ``obs["batch"]`` and ``obs["label"]``."""
    if name.endswith(SKEWED):
        return skewed(study(name.removesuffix(SKEWED)))
    if name == "blood":
        return blood()
    if (source := name.removeprefix("planted ")) != name:
        return with_factors(real(source), PLANTED[source])
    adata = real(name)
    return _study(adata, *(adata.obs[column] for column in COLUMNS[name]))


def transfer(points: np.ndarray, labels: np.ndarray, batches: np.ndarray) -> float:
    """The balanced accuracy of a vote among neighbours from other batches."""
    truths, guesses, one_hot = [], [], np.eye(labels.max() + 1)
    for batch in np.unique(batches):
        others = batches != batch
        known = one_hot[labels[others]].sum(axis=0) >= LEAST_CELLS
        if (cells := ~others & known[labels]).any():
            search = NearestNeighbors(n_neighbors=N_NEIGHBOURS).fit(points[others])
            found = search.kneighbors(points[cells], return_distance=False)
            guesses.append(one_hot[labels[others][found]].sum(axis=1).argmax(axis=1))
            truths.append(labels[cells])
    with warnings.catch_warnings(action="ignore"):  # A guess may be of a type that is not scored.
        return balanced_accuracy_score(np.concatenate(truths), np.concatenate(guesses))


def mixing(points: np.ndarray, labels: np.ndarray, batches: np.ndarray) -> float:
    """The share of neighbours of the same type and another batch, over that of perfect mixing."""
    found = neighbours(points)
    mixed = (batches[found] != batches[:, None]) & (labels[found] == labels[:, None])
    table = np.zeros((labels.max() + 1, batches.max() + 1))
    np.add.at(table, (labels, batches), 1)
    of_type = table.sum(axis=1)[labels]
    return mixed.mean() / np.mean((of_type - table[labels, batches]) / np.maximum(of_type - 1, 1))


def measures(points: np.ndarray, adata: AnnData, clusters: bool = True) -> dict[str, float]:
    """On up to 4,000 random cells, of types with at least 8: fewer cannot win a vote of 15."""
    labels, batches = label_codes(adata), pd.factorize(adata.obs["batch"], sort=True)[0]
    is_scored = (labels >= 0) & (np.bincount(labels + 1)[labels + 1] >= LEAST_CELLS)
    cells = np.random.default_rng(0).permutation(np.flatnonzero(is_scored))[:N_CELLS]
    points, labels, batches = points[cells], labels[cells], batches[cells]
    return {
        "Transfer": transfer(points, labels, batches),
        "Clusters": cluster_accuracy(points, labels) if clusters else np.nan,
        "Votes": vote_accuracy(points, labels),
        "Mixing": mixing(points, labels, batches),
    }


def _harmony(points: np.ndarray, adata: AnnData) -> np.ndarray:
    holder = AnnData(obs=adata.obs[["batch"]].copy(), obsm={"X_pca": points})
    return sc.pp.harmony_integrate(holder, "obs.batch", use="obsm.X_pca", out=True, rng=0)


def _log1p_harmony(adata: AnnData, scale: bool) -> np.ndarray:
    logs = AnnData(adata.X.copy(), obs=adata.obs[["batch"]].copy())
    sc.pp.normalize_total(logs)
    sc.pp.log1p(logs)
    sc.pp.highly_variable_genes(logs, n_top_genes=min(N_GENES, logs.n_vars), batch_key="batch")
    expression = logs.X[:, logs.var["highly_variable"].to_numpy()].toarray()
    if scale:
        expression = sc.pp.scale(expression, max_value=10)
    return _harmony(sc.pp.pca(expression, n_comps=30 if scale else 50), adata)


METHODS: dict[str, Callable[[AnnData], np.ndarray]] = {
    "log1p, Harmony": partial(_log1p_harmony, scale=False),
    "scaled, Harmony": partial(_log1p_harmony, scale=True),
    "recipe, Harmony": lambda adata: _harmony(recipe_scores(adata, batch="batch"), adata),
    "integrate": partial(recipe_scores, batch="batch", integrate=True),
}


@cache
def _results(name: str) -> pd.DataFrame:
    """Methods by measures."""
    adata = study(name)
    return pd.DataFrame({k: measures(method(adata), adata) for k, method in METHODS.items()}).T


def _mean_rows(title: str, names: list[str]) -> Rows:
    means = sum(map(_results, names)) / len(names)
    texts = {measure: marked(means[measure].to_dict()) for measure in means}
    for method in METHODS:
        yield {"Studies": title, "Method": method, **{k: v[method] for k, v in texts.items()}}


def studies() -> Rows:
    """Means of the studies as they are and skewed."""
    yield from _mean_rows("twelve", TWELVE)
    yield from _mean_rows("blood", STRONG[:2])
    yield from _mean_rows("planted", STRONG[2:])


def by_study() -> Rows:
    for name in TWELVE + STRONG:
        for measure, scores in _results(name).items():
            yield {"Study": name, "Measure": measure, **marked(scores.to_dict())}


def unequal_halves() -> AnnData:
    """kang's controls with planted factors. Every other type keeps a quarter in each half."""
    adata = real("kang_ifnb")
    adata = adata[adata.obs["condition"] == "control"].copy()
    adata = with_factors(adata, "seurat_annotations", n_batches=2, spread=0.5, own=0)
    is_thinned = (label_codes(adata) + adata.obs["batch"].cat.codes.to_numpy()) % 2 == 0
    return adata[~is_thinned | (np.random.default_rng(1).random(adata.n_obs) < 0.25)].copy()


def factor_errors(adata: AnnData, rates: np.ndarray) -> np.ndarray:
    """Relative errors of the ratio of two batches' `rates`, for genes with means over 0.5.

    Size factors absorb a factor that all genes share, so the median is taken off.
    """
    genes = np.asarray(adata.X.mean(axis=0)).ravel() > 0.5
    ratios = np.log(rates[:, genes] / adata.varm["planted"][genes].T)
    errors = ratios[0] - ratios[1]
    return np.expm1(np.abs(errors - np.median(errors)))


def _batch_rates(adata: AnnData) -> np.ndarray:
    """Batches by genes, from a model with one log rate for each."""
    scp.pp.recipe(adata := bare(adata), batch="batch", integrate=True)
    return np.exp(np.asarray(adata.varm["nb_coefficients"]).T)


def _votes_row(case: str, adata: AnnData) -> dict[str, str]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = METHODS["integrate"](adata)
    peers = {name: method(adata) for name, method in METHODS.items() if name != "integrate"}
    found = {"none": recipe_scores(adata, batch="batch"), **peers, "integrate": ours}
    votes = {name: f"{vote_accuracy(z, label_codes(adata)):.3f}" for name, z in found.items()}
    has_warned = any("matched" in str(each.message) for each in caught)
    return {"Case": case, **votes, "Warned": "yes" if has_warned else "no"}


def special_cases() -> Rows:
    """Votes where there is nothing to remove, and how well planted factors are recovered."""
    adata = real("pbmc3k")
    types = adata.obs["cell_type"]
    for n_batches in (2, 40):
        batches = np.random.default_rng(0).integers(n_batches, size=adata.n_obs)
        yield _votes_row(f"votes, {n_batches} random batches", _study(adata, batches, types))
    yield (row := _votes_row("votes, sorted types as batches", _study(adata, types, types)))
    adata = unequal_halves()
    share = np.mean(factor_errors(adata, _batch_rates(adata)) < 0.15)
    yield dict.fromkeys(row, "") | {
        "Case": "share of planted factors within 15%",
        "integrate": f"{share:.3f}",
    }
