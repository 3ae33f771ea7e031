"""The one way into an AnnData.

Each result has a record in `.uns`, with its `kind` and its `entries`. Names that say what they
hold are ours, and are replaced without asking. Any other entry is replaced only if a record of the
same kind lists it.
"""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

import pandas as pd
from anndata import AnnData

from .migration import upgraded_records
from .places import Place, exists, in_memory, parse, read_record

Changes: TypeAlias = dict[Place, Any]  # None removes an entry

_RESERVED = "nb", "hvg", "pca", "PCs", "lm", "projection", "fit_check", "integration", "novelty"
_OUR_NAMES = {
    "model": "uns.nb obs.nb_* var.nb_* obsm.nb_* varm.nb_*",
    "residuals": "*.pearson_residuals*",
    "linear": "uns.lm *.lm_*",
    "linear residuals": "*.lm_*",
    "check": "obs.fit_mean_square",
    "selection": "uns.hvg var.means var.variances var.residual_variances var.highly_variable "
    "var.highly_variable_rank var.highly_variable_nbatches var.highly_variable_intersection",
    "pca": "uns.pca obsm.X_pca varm.PCs obsm.pca varm.pca var.pca_center",
}


class Result(NamedTuple):
    """It takes the place of the result of its kind under `uns[key]`, and of all its entries."""

    kind: str
    key: str
    record: dict[str, Any] | None  # None leaves no record
    entries: Mapping[Place, Any] = {}
    kept: Collection[Any] = ()  # places that stay as they are, if the earlier result has them


def layer_result(kind: str, place: Place, values: Any) -> Result:
    """A layer that comes beside another result, and outlives it."""
    return Result(kind, f"{place.key}_layer", {}, {place: values})


def listed(adata: AnnData, kind: str, upgrades: Changes | None = None) -> dict[str, list[Place]]:
    """The entries of each record of one kind, by its key."""
    upgrades = upgraded_records(adata) if upgrades is None else upgrades
    records = dict(adata.uns) | {place.key: record for place, record in upgrades.items()}
    return {
        key: [Place.of(entry) for entry in in_memory(record["entries"])]
        for key, record in records.items()
        if isinstance(record, dict) and "entries" in record and str(record.get("kind")) == kind
    }


def require_replaceable(adata: AnnData, kind: str, places: Iterable[Place]) -> None:
    records, patterns = listed(adata, kind), _OUR_NAMES.get(kind, "").split()
    own = {Place("uns", key) for key in records}.union(*records.values())
    for place in places:
        is_ours = place in own or any(fnmatchcase(str(place), each) for each in patterns)
        if exists(adata, place) and not is_ours:
            other_name = (
                "" if kind in ("model", "projection") else ", or give the result another name"
            )
            raise ValueError(
                f"This would overwrite `adata.{place.container}[{place.key!r}]`, and no record in "
                f"`.uns` shows that it holds the same kind of result. Rename or delete that "
                f"entry{other_name}."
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
    if isinstance(out, str) and out == "X":
        raise ValueError(
            f"`{argument}` cannot be X, since counts are never replaced. Leave it out, or give a "
            "name. Afterwards you can assign a layer yourself: `adata.X = adata.layers[name]`."
        )
    place = parse(out, argument, containers)
    if not place.key or "/" in place.key:
        raise ValueError(f"`{argument}` needs a name without '/', which files cannot store.")
    if place.key not in own and (place.key in _RESERVED or place.key.startswith("nb_")):
        raise ValueError(
            f"`{argument}`: scpearson uses the name {place.key!r} itself. Choose another."
        )
    if str(place) in map(str, [*inputs, read_record(adata, "nb").get("use")]):
        raise ValueError(f"`{argument}` would overwrite the input in {place}. Choose another name.")
    return place


def _load_obs(adata: AnnData) -> None:
    """scanpy's clustering and plots need obs as a DataFrame. But var must stay lazy.

    anndata empties a target before it writes, so writing lazy data over its source destroys it.
    It refuses to write only while obs or var is still lazy.
    """
    if not isinstance(adata.obs, pd.DataFrame) and not isinstance(adata.var, pd.DataFrame):
        adata.obs = adata.obs.to_memory()
        numbers, names = adata.var.index_dim, adata.var.true_index_dim
        if numbers != names:  # Under `load_annotation_index=False`, the genes need names too.
            adata.var = adata.var.ds.compute().swap_dims({numbers: names}).drop_vars(numbers)


def write(adata: AnnData, *results: Result) -> None:
    """Store all the results of one call, once nothing else can fail any more."""
    upgrades = upgraded_records(adata)
    changes = dict(upgrades)
    for kind, key, record, entries, kept in results:
        earlier = listed(adata, kind, upgrades).get(key, [])
        written = [place for place, value in entries.items() if value is not None]
        require_replaceable(adata, kind, written + [Place("uns", key)] * (record is not None))
        staying = [p for p in earlier if str(p) in map(str, kept) and exists(adata, p)]
        if record is not None:
            record = record | {"kind": kind, "entries": sorted(map(str, {*written, *staying}))}
        changes |= {place: None for place in earlier if place not in staying}
        changes |= {**entries, Place("uns", key): record}

    if adata.is_view:  # Setting a whole attribute makes it a copy, and spares its parent.
        adata.obs = adata.obs.copy()
    _load_obs(adata)
    for place, value in changes.items():
        holder = getattr(adata, place.container)
        if value is not None:
            holder[place.key] = value
        elif exists(adata, place):
            is_lazy = place.container in ("obs", "var") and not isinstance(holder, pd.DataFrame)
            del (holder.ds if is_lazy else holder)[place.key]


def columns(table: pd.DataFrame, prefix: str = "") -> Changes:
    """The changes that put a per-gene table into var."""
    return {
        Place("var", f"{prefix}{name}"): column.to_numpy(copy=True)
        for name, column in table.items()
    }
