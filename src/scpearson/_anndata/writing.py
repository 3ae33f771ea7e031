"""The one way into an AnnData. It replaces only what the same result wrote before."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import pandas as pd
from anndata import AnnData

from .lazy import set_annotations
from .ownership import MODEL, PCA, SELECTION, Owners, read_owners, record_owners
from .places import Place, exists, parse, read_record

Changes: TypeAlias = dict[Place, Any]  # None removes an entry

_NOT_OURS = "data that scpearson did not write, or whose record a `concat` has dropped"
_RESERVED = "nb", "hvg", "pca", "PCs", "lm", "projection", "fit_check", "scpearson"
# scanpy's own names for these results, which it too replaces without asking.
_STANDARD = {
    SELECTION: "uns.hvg var.means var.variances var.residual_variances var.highly_variable "
    "var.highly_variable_rank var.highly_variable_nbatches var.highly_variable_intersection",
    PCA: "uns.pca obsm.X_pca varm.PCs obsm.pca varm.pca",
}


def without_earlier(adata: AnnData, owner: str) -> Changes:
    """The changes that remove all that `owner` wrote."""
    return {place: None for place, own in read_owners(adata).items() if own == owner}


def _is_foreign(adata: AnnData, owners: Owners, owner: str, place: Place) -> bool:
    is_standard = str(place) in _STANDARD.get(owner, "").split()
    return exists(adata, place) and owners.get(place) != owner and not is_standard


def _require_own(adata: AnnData, owners: Owners, owner: str, places: Iterable[Place]) -> None:
    for place in places:
        if _is_foreign(adata, owners, owner, place):
            holds = "another result" if place in owners else _NOT_OURS
            other_name = "" if owner == MODEL else ", or give the result another name"
            raise ValueError(
                f"This would overwrite `adata.{place.container}[{place.key!r}]`, which holds "
                f"{holds}. Rename or delete that entry{other_name}."
            )


def require_replaceable(adata: AnnData, owner: str, places: Iterable[Place]) -> None:
    _require_own(adata, read_owners(adata), owner, places)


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
    owners = read_owners(adata)
    changes: Changes = {}
    for owner, own in results.items():
        _require_own(adata, owners, owner, (p for p, value in own.items() if value is not None))
        own = {p: v for p, v in own.items() if not _is_foreign(adata, owners, owner, p)}
        changes |= own
        owners |= dict.fromkeys(own, owner)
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
    record_owners(adata, {p: own for p, own in owners.items() if changes.get(p, True) is not None})


def columns(table: pd.DataFrame, prefix: str = "") -> Changes:
    """The changes that put a per-gene table into var."""
    return {
        Place("var", f"{prefix}{name}"): column.to_numpy(copy=True)
        for name, column in table.items()
    }
