"""Reading what earlier releases stored, in formats 1 and 2."""

from typing import Any

import numpy as np
from anndata import AnnData

from .places import Place, exists, read_record

# For each kind of result in format 1: a key that only its record has, and its entries.
_FORMAT_1 = {
    "residuals": ("clipped_fraction", "layers.* var.*_variance var.*_df var.*_mean"),
    "corrected": ("target_depth", "layers.*"),
    "linear": (
        "orthogonality",
        "var.*_variance var.*_df var.*_rank var.*_rss var.*_variance_low var.*_variance_high "
        "var.*_moderated_variance",
    ),
    "selection": (
        "computed_on",
        "var.* var.*_rank var.*_means var.*_variances var.*_residual_variances var.*_nbatches "
        "var.*_intersection",
    ),
    "pca": ("variance_ratio", "obsm.* varm.* var.pca_center var.pca_check"),
    "projection": ("missing_genes", ""),
}
_KEYS = {"model": "nb", "pca X_pca": "pca", "projection": "projection"}  # in uns, by result


def settings_of_format_1(settings: dict[str, Any]) -> dict[str, Any]:
    """It has no grand total, and its recipes stored the model of their PCA."""
    sources = {"size_factors": "means"} if settings["method"] == "supplied" else {}
    added = {"amplification": 1.0, "total": np.inf, "entries": settings["pieces"]}
    return added | settings | sources


def _written_in_format_1(records: dict[str, dict[str, Any]]) -> list[tuple[str, str]]:
    """Each entry with its result, such as "pca X_pca", as format 2 lists them."""
    written = []
    for key, record in records.items():
        if "pieces" in record:
            supplied = [record.get(name, "") for name in ("mean", "entry_dispersion")]
            own = [*record["pieces"], *(each for each in supplied if ".nb_" in each)]
            written += [(each, "model") for each in own]
        for kind, (marker, entries) in _FORMAT_1.items():
            if marker in record:
                own = [] if key == "hvg" else entries.split()  # That one has scanpy's own keys.
                written += [(each.replace("*", key), f"{kind} {key}") for each in ["uns.*", *own]]
        if "orthogonality" in record:
            written.append((record["residuals"], "linear residuals"))
    return [(entry, result) for entry, result in written if entry]


def upgraded_records(adata: AnnData) -> dict[Place, Any]:
    """The changes that give each earlier record its kind and its entries."""
    earlier = {
        key: record
        for key, record in adata.uns.items()
        if isinstance(record, dict) and "kind" not in record and {"fit_id", "version"} & set(record)
    }
    earlier = {key: read_record(adata, key) for key in earlier}
    listed = read_record(adata, "scpearson").get("written")
    written = _written_in_format_1(earlier) if listed is None else [(*map(str, e),) for e in listed]
    changes: dict[Place, Any] = {} if listed is None else {Place("uns", "scpearson"): None}
    for entry, result in written:
        (kind, _, key), place = result.partition(" "), Place.of(entry)
        key = _KEYS.get(result, key)
        if result in ("means", "linear residuals"):
            kind, key = result, f"{place.key}_layer"
        had_no_record = (f"uns.{key}", result) not in written and key not in ("nb", "pca")
        if exists(adata, place) and (key in earlier or (had_no_record and key not in adata.uns)):
            record = earlier.get(key, {}) | {"kind": kind, "entries": []}
            record = changes.setdefault(Place("uns", key), record)
            record["entries"] += [] if place.container == "uns" else [str(entry)]
    return changes
