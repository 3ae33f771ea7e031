"""Places in an AnnData: how they are spelt, read and written."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple

import pandas as pd
from anndata import AnnData

_CONTAINERS = "layers", "obs", "var", "obsm", "varm"
_RESERVED = "nb", "hvg", "pca", "lm", "projection"


class Place(NamedTuple):
    container: str
    key: str = ""  # none for "X" and "raw"

    def __str__(self) -> str:
        return f"{self.container}.{self.key}" if self.key else self.container


def is_place(value: Any) -> bool:
    return isinstance(value, str) or type(value).__module__.startswith("anndata.acc")


def _from_accessor(accessor: Any) -> Place:
    from anndata import acc

    if isinstance(accessor, acc.AdRef):
        if isinstance(accessor.acc, acc.MetaAcc) and isinstance(accessor.idx, str):
            return Place(accessor.acc.dim, accessor.idx)
        if accessor.idx == (slice(None), slice(None)):
            accessor = accessor.acc
    if isinstance(accessor, acc.LayerAcc):
        return Place("X") if accessor.k is None else Place("layers", accessor.k)
    if isinstance(accessor, acc.MultiAcc):
        return Place(f"{accessor.dim}m", accessor.k)
    raise ValueError(f"{accessor!r} is not a whole matrix or a column of obs or var.")


def parse(value: Any, argument: str, containers: tuple[str, ...]) -> Place:
    """A bare name is a key of the first of the allowed `containers`."""
    if not is_place(value):
        raise TypeError(
            f"`{argument}` must name a place, such as '{containers[0]}.name', "
            f"not a {type(value).__name__}."
        )
    if not isinstance(value, str):
        place = _from_accessor(value)
    elif value in ("X", "raw", "raw.X") and containers[0] not in ("obs", "var"):
        place = Place(value.removesuffix(".X"))
    else:
        head, _, tail = value.partition(".")
        place = Place(head, tail) if head in _CONTAINERS and tail else Place(containers[0], value)
    if place.container not in containers:
        raise ValueError(f"`{argument}` must be in {' or '.join(containers)}, not {str(place)!r}.")
    return place


def annotations(adata: AnnData, axis: str) -> pd.DataFrame:
    """obs or var as a DataFrame, also where it was opened lazily."""
    frame = getattr(adata, axis)
    return frame if isinstance(frame, pd.DataFrame) else frame.to_memory()


def keys(adata: AnnData, container: str) -> list[Any]:
    holder = getattr(adata, container)
    return [key for key in getattr(holder, "columns", holder) if key is not None]


def suggest(name: str, choices: Iterable[Any]) -> str:
    names = [str(choice) for choice in choices]
    if len(names) <= 12:
        return f"There are: {', '.join(map(repr, names))}." if names else "There are none."
    close = get_close_matches(name, names)
    return f"Did you mean {' or '.join(map(repr, close))}?" if close else "Check the spelling."


def locate(adata: AnnData, value: Any, argument: str, containers: tuple[str, ...]) -> Place:
    """As `parse`, but a bare name may be a key of any of the `containers`."""
    place = parse(value, argument, containers)
    if place.key != value:
        return place
    keyed = [each for each in containers if each in _CONTAINERS]
    found = [Place(each, value) for each in keyed if value in keys(adata, each)]
    if len(found) > 1:
        raise ValueError(f"`{argument}={value!r}` is ambiguous: say '{found[0]}' or '{found[1]}'.")
    return found[0] if found else place


def read(adata: AnnData, place: Place) -> Any:
    if place.container in ("X", "raw"):
        holder = adata if place.container == "X" else adata.raw
        if holder is None or (matrix := holder.X) is None:
            hint = suggest("", keys(adata, "layers"))
            raise ValueError(f"`adata.{place}` is empty. Name a layer with `use=`. {hint}")
        return matrix
    known = keys(adata, place.container)
    if place.key not in known:
        raise KeyError(
            f"{place.key!r} is not in `adata.{place.container}`. {suggest(place.key, known)}"
        )
    if place.container in ("obs", "var"):
        column = getattr(adata, place.container)[place.key]
        return (
            column
            if isinstance(column, pd.Series)
            else annotations(adata, place.container)[place.key]
        )
    return getattr(adata, place.container)[place.key]


def in_memory(value: Any) -> Any:
    """A small element that may have been opened lazily."""
    if hasattr(value, "compute"):
        return value.compute()
    return value.to_memory() if hasattr(value, "to_memory") else value


def destination(
    adata: AnnData, out: Any, argument: str, containers: tuple[str, ...], own: str = ""
) -> Place:
    """Where to write. `own` is the reserved name that the caller may use."""
    require_writable(adata)
    place = parse(out, argument, containers)
    if not place.key or "/" in place.key:
        raise ValueError(f"`{argument}` needs a name without '/', which files cannot store.")
    if place.key != own and (place.key in _RESERVED or place.key.startswith("nb_")):
        raise ValueError(
            f"`{argument}`: scpearson uses the name {place.key!r} itself. Choose another."
        )
    protect(place, argument, [adata.uns.get("nb", {}).get("use")])
    return place


def protect(target: Place, argument: str, inputs: Iterable[Any]) -> None:
    if str(target) in map(str, inputs):
        raise ValueError(
            f"`{argument}` would overwrite the input in {target}. Choose another name."
        )


def require_writable(adata: AnnData) -> None:
    if adata.is_view and adata.isbacked:
        raise ValueError(
            "A slice of a backed AnnData cannot hold results. Load the slice with `.to_memory()`, "
            "or open the file with `anndata.experimental.read_lazy` and slice that."
        )


def write(adata: AnnData, changes: dict[Place, Any]) -> None:
    """Apply all the changes of one call, once nothing can fail any more. None removes a key."""
    if adata.is_view:  # Setting a whole attribute makes it a copy, and spares its parent.
        adata.obs = annotations(adata, "obs").copy()
    for axis in ("obs", "var"):
        if not isinstance(getattr(adata, axis), pd.DataFrame):
            setattr(adata, axis, annotations(adata, axis))
    for (container, key), value in changes.items():
        holder = getattr(adata, container)
        if value is not None:
            holder[key] = value
        elif key in holder:
            del holder[key]


def columns(table: pd.DataFrame, prefix: str = "") -> dict[Place, Any]:
    """The changes that put a per-gene table into var."""
    return {
        Place("var", f"{prefix}{name}"): column.to_numpy(copy=True)
        for name, column in table.items()
    }
