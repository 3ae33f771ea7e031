"""The one way into an AnnData. It replaces only what the same result wrote before.

`uns["scpearson"]["written"]` lists each entry that we wrote beside its owner, such as "pca X_pca".
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

import pandas as pd
from anndata import AnnData

from .lazy import set_annotations
from .places import Place, exists, keys, parse, read, read_record

Changes: TypeAlias = dict[Place, Any]  # None removes an entry

MODEL, SELECTION, PCA, PROJECTION = "model", "selection hvg", "pca X_pca", "projection"
_RESERVED = "nb", "hvg", "pca", "PCs", "lm", "projection", "fit_check", "scpearson"
# scanpy's own names for these results, which it too replaces without asking.
_STANDARD = {
    SELECTION: "uns.hvg var.means var.variances var.residual_variances var.highly_variable "
    "var.highly_variable_rank var.highly_variable_nbatches var.highly_variable_intersection",
    PCA: "uns.pca obsm.X_pca varm.PCs obsm.pca varm.pca",
}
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
    "pca": ("regress_out", "X_pca", "obsm.* varm.* var.pca_center var.pca_check"),
    "check": ("by_abundance", "fit_check", "obs.fit_mean_square"),
}
_MODEL_NAMES = (
    "fit_id total checksum column size_factor split batch status phi phi_raw slope mask "
    "mean_total phi_total design levels regressors coefficients absent"
)


def _recognise(adata: AnnData) -> dict[Place, str]:
    """Our entries where there is no list: in files of format 1, and after a `concat`."""
    model = read_record(adata, "nb")
    found: dict[Place, str] = {}
    was_fitted = any("nb_fit_id" in keys(adata, axis) for axis in ("obs", "var"))
    records = {key: read_record(adata, key) for key in adata.uns}
    for kind, (marker, default, entries) in _KINDS.items():
        names = [key for key, record in records.items() if marker in record]
        names = [key for key in names if {"fit_id", "version"} & set(records[key])]
        found |= {Place("uns", key): f"{kind} {key}" for key in names}
        by_default = [default] * (was_fitted and "fit_id" not in model)
        for key in {*names, *by_default} - {"hvg"}:  # That selection has scanpy's own keys.
            key = default if key == "pca" else key
            own = [Place.of(entry.replace("*", key)) for entry in ["uns.*", *entries.split()]]
            # Without a record, a layer may as well be the user's, as from scanpy or SoupX.
            own = [place for place in own if key in names or place.container != "layers"]
            found |= dict.fromkeys(own, f"{kind} {key}")
        if kind == "linear":
            found |= {Place.of(records[key]["residuals"]): "linear residuals" for key in names}
    for key in keys(adata, "layers"):
        ids = Place("obs", f"{key}_fit_id")
        if exists(adata, ids) and read(adata, ids).notna().all():
            found |= dict.fromkeys([Place("layers", key), ids], f"residuals {key}")
    if "missing_genes" in records.get("projection", {}):
        found[Place("uns", "projection")] = PROJECTION
    listed = model.get("entries", model.get("pieces", []))  # "pieces" in format 1
    if "fit_id" in model:
        kept = [model.get(key, "") for key in ("mean", "entry_dispersion")]
        names = [*listed, "uns.nb", *(each for each in kept if ".nb_" in each)]
        found |= dict.fromkeys(map(Place.of, names), MODEL)
    elif was_fitted:
        for container in ("obs", "var", "obsm", "varm"):
            found |= {Place(container, f"nb_{name}"): MODEL for name in _MODEL_NAMES.split()}
        found[Place("uns", "nb")] = MODEL
    return found


def _owners(adata: AnnData) -> dict[Place, str]:
    listed = read_record(adata, "scpearson").get("written")
    owners = _recognise(adata) if listed is None else {Place.of(p): str(o) for p, o in listed}
    return {place: owner for place, owner in owners.items() if place.key and exists(adata, place)}


def without_earlier(adata: AnnData, owner: str) -> Changes:
    """The changes that remove all that `owner` wrote."""
    return {place: None for place, own in _owners(adata).items() if own == owner}


def _is_foreign(adata: AnnData, owners: dict[Place, str], owner: str, place: Place) -> bool:
    is_standard = str(place) in _STANDARD.get(owner, "").split()
    return exists(adata, place) and owners.get(place) != owner and not is_standard


def require_replaceable(adata: AnnData, owner: str, places: Iterable[Place]) -> None:
    owners = _owners(adata)
    for place in places:
        if _is_foreign(adata, owners, owner, place):
            holds = "another result" if place in owners else "data that scpearson did not write"
            other_name = "" if owner == MODEL else ", or give the result another name"
            raise ValueError(
                f"This would overwrite `adata.{place.container}[{place.key!r}]`, which holds "
                f"{holds}. Rename or delete that entry{other_name}."
            )


def require_writable(adata: AnnData) -> None:
    if adata.is_view and adata.isbacked:
        raise ValueError(
            "A slice of a backed AnnData cannot hold results. Load the slice with `.to_memory()`, "
            "or open the file with `anndata.experimental.read_lazy` and slice that."
        )


def destination(
    adata: AnnData,
    out: Any,
    argument: str,
    containers: tuple[str, ...],
    *,
    own: Iterable[str] = (),
    inputs: Iterable[Any] = (),
) -> Place:
    """Where to write. `own` are reserved names that the caller may use, and `inputs` its places."""
    require_writable(adata)
    place = parse(out, argument, containers)
    if not place.key or "/" in place.key:
        raise ValueError(f"`{argument}` needs a name without '/', which files cannot store.")
    if place.key not in own and (place.key in _RESERVED or place.key.startswith("nb_")):
        raise ValueError(
            f"`{argument}`: scpearson uses the name {place.key!r} itself. Choose another."
        )
    model = read_record(adata, "nb")
    if str(place) in map(str, [*inputs, model.get("use")]):
        raise ValueError(f"`{argument}` would overwrite the input in {place}. Choose another name.")
    return place


def write(adata: AnnData, results: dict[str, Changes]) -> None:
    """Apply all the changes of one call, by owner, once nothing else can fail any more."""
    owners = _owners(adata)
    changes: Changes = {}
    for owner, own in results.items():
        require_replaceable(adata, owner, (p for p, value in own.items() if value is not None))
        own = {p: v for p, v in own.items() if not _is_foreign(adata, owners, owner, p)}
        changes |= own
        owners |= dict.fromkeys(own, owner)
    written = [[str(p), owner] for p, owner in owners.items() if changes.get(p, True) is not None]
    changes[Place("uns", "scpearson")] = {"written": sorted(written)}
    for axis in ("obs", "var"):
        set_annotations(adata, axis, {p.key: v for p, v in changes.items() if p.container == axis})
    for (container, key), value in changes.items():
        if container in ("obs", "var"):
            continue
        holder = getattr(adata, container)
        if value is not None:
            holder[key] = value
        elif key in holder:
            del holder[key]


def columns(table: pd.DataFrame, prefix: str = "") -> Changes:
    """The changes that put a per-gene table into var."""
    return {
        Place("var", f"{prefix}{name}"): column.to_numpy(copy=True)
        for name, column in table.items()
    }
