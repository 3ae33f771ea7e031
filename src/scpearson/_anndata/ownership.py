"""Which entries of an AnnData we wrote, and for which result: their owner, such as "pca X_pca".

`uns["scpearson"]` lists them. But a `concat` drops that list, or keeps the list of one part. It
keeps obs, so there each cell also names what was written for it.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .places import Place, exists, keys, read, read_record

Owners = dict[Place, str]

MODEL, SELECTION, PCA, PROJECTION = "model", "selection hvg", "pca X_pca", "projection"
_FIT_ID, _FURTHER_ENTRIES = Place("obs", "nb_fit_id"), Place("obs", "nb_entries")
_PLAIN_MODEL = (
    "obs.nb_fit_id obs.nb_total obs.nb_checksum obs.nb_size_factor var.nb_fit_id var.nb_total "
    "var.nb_checksum var.nb_column var.nb_status var.nb_phi varm.nb_coefficients"
)
_BY_CELL = "obs", "obsm", "layers"
# To recognise results without the list: a key of their record, their default name, their entries.
_KINDS = {
    "residuals": (
        "clipped_fraction",
        "pearson_residuals",
        "layers.* var.*_variance var.*_df var.*_mean",
    ),
    "corrected": ("target_depth", "", "layers.*"),
    "linear": (
        "orthogonality",
        "lm",
        "var.*_variance var.*_df var.*_rank var.*_rss var.*_variance_low var.*_variance_high "
        "var.*_moderated_variance",
    ),
    "selection": (
        "computed_on",
        "",
        "var.* var.*_rank var.*_means var.*_variances var.*_residual_variances var.*_nbatches "
        "var.*_intersection",
    ),
    "pca": ("variance_ratio", "X_pca", "obsm.* varm.* var.pca_center var.pca_check"),
    "check": ("by_abundance", "fit_check", "obs.fit_mean_square"),
}
# Under default names: the column that a `concat` keeps whenever it keeps any of that result's.
_SURVIVING_COLUMNS = {
    "residuals": "var.pearson_residuals_df",
    "linear": "var.lm_rank",
    "pca": "var.pca_check",
}


def constant_column(text: str, length: int) -> pd.Categorical:
    return pd.Categorical.from_codes(np.zeros(length, np.int8), [text])


def further_entries(places: Iterable[Place], n_cells: int) -> dict[Place, Any]:
    """A column that names itself, and those of a model's `places` that the plain model lacks."""
    further = sorted(set(map(str, places)) - set(_PLAIN_MODEL.split()))
    text = " ".join([str(_FURTHER_ENTRIES), *further])
    return {_FURTHER_ENTRIES: constant_column(text, n_cells)} if further else {}


def _column(adata: AnnData, place: Place) -> pd.Categorical:
    """With "" for the cells that have no value."""
    if not exists(adata, place):
        return constant_column("", adata.n_obs)
    codes, values = pd.factorize(read(adata, place), use_na_sentinel=False)
    return pd.Categorical(["" if pd.isna(value) else str(value) for value in values])[codes]


def _of_kind(kind: str, key: str) -> Owners:
    entries = "uns.*", *_KINDS[kind][2].split()
    return {Place.of(entry.replace("*", key)): f"{kind} {key}" for entry in entries}


def _from_records(adata: AnnData) -> Owners:
    """Without the list, as in files of format 1, each result's record in uns shows what is ours."""
    found: Owners = {}
    records = {key: read_record(adata, key) for key in adata.uns}
    for kind, (marker, default, _) in _KINDS.items():
        for key, record in records.items():
            # The selection "hvg" has scanpy's own keys.
            if marker in record and {"fit_id", "version"} & set(record) and key != "hvg":
                found |= _of_kind(kind, default if key == "pca" else key)
                if kind == "linear":
                    found[Place.of(record.get("residuals", "layers"))] = "linear residuals"
    if "missing_genes" in records.get("projection", {}):
        found[Place("uns", "projection")] = PROJECTION
    if "fit_id" in (model := records.get("nb", {})):
        listed = model.get("entries", model.get("pieces", []))  # "pieces" in format 1
        kept = [model.get(key, "") for key in ("mean", "entry_dispersion")]
        names = [*listed, "uns.nb", *(each for each in kept if ".nb_" in each)]
        found |= dict.fromkeys(map(Place.of, names), MODEL)
    return found


def _from_cells(adata: AnnData) -> Owners:
    """After a `concat`: the entries that hold nothing but what we wrote in the parts."""
    if not any("nb_fit_id" in keys(adata, axis) for axis in ("obs", "var")):
        return {}
    found = {Place("uns", "nb"): MODEL}
    for kind, column in _SURVIVING_COLUMNS.items():
        known = ("uns", "var") if exists(adata, Place.of(column)) else ("uns",)
        found |= {p: o for p, o in _of_kind(kind, _KINDS[kind][1]).items() if p.container in known}

    def claim(place: Place, owner: str, cells: Any) -> None:
        if place.container == "obs" and exists(adata, place):
            cells = cells | read(adata, place).isna().to_numpy()
        if np.all(cells):
            found[place] = owner

    fitted, further = _column(adata, _FIT_ID) != "", _column(adata, _FURTHER_ENTRIES)
    for place in map(Place.of, _PLAIN_MODEL.split()):
        claim(place, MODEL, fitted if place.container == "obs" else True)
    own_name = str(_FURTHER_ENTRIES)  # A column that does not begin with it is the user's.
    lists: list[list[str]] = [
        text.split() if text.startswith(own_name) else [] for text in further.categories
    ]
    for name in set().union(*lists):
        claim(Place.of(name), MODEL, np.array([name in each for each in lists])[further.codes])
    for key in keys(adata, "layers"):
        ids = Place("obs", f"{key}_fit_id")
        has_id = _column(adata, ids) != ""
        for place in (Place("layers", key), ids):
            claim(place, f"residuals {key}", has_id)
    return found


def _has_other_cells(adata: AnnData, record: dict[str, Any]) -> bool:
    n_obs = record.get("n_obs", adata.n_obs)
    if adata.n_obs == n_obs and not exists(adata, _FIT_ID):  # as after tidying obs
        return False
    fit_ids = set(_column(adata, _FIT_ID).categories)
    return adata.n_obs > n_obs or not fit_ids <= set(record.get("fit_ids", []))


def read_owners(adata: AnnData) -> Owners:
    record, model = read_record(adata, "scpearson"), read_record(adata, "nb")
    if "written" in record:
        owners = {Place.of(place): str(owner) for place, owner in record["written"]}
    else:
        owners = _from_records(adata)
        record = {"fit_ids": [model.get("fit_id", "")], "n_obs": model.get("n_obs", adata.n_obs)}
    if has_other_cells := _has_other_cells(adata, record):
        owners = {place: own for place, own in owners.items() if place.container not in _BY_CELL}
    if has_other_cells or not owners:
        owners = _from_cells(adata) | owners
    return {place: owner for place, owner in owners.items() if place.key and exists(adata, place)}


def record_owners(adata: AnnData, owners: Owners) -> None:
    """With enough about the cells to notice later that others have joined them."""
    adata.uns["scpearson"] = {
        "written": sorted([str(place), owner] for place, owner in owners.items()),
        "n_obs": adata.n_obs,
        "fit_ids": list(_column(adata, _FIT_ID).categories),
    }
