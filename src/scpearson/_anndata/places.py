"""Places in an AnnData: how they are spelt and read."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, NamedTuple

import pandas as pd
from anndata import AnnData

_CONTAINERS = "layers", "obs", "var", "obsm", "varm"


class Place(NamedTuple):
    container: str
    key: str = ""  # none for "X" and "raw"

    def __str__(self) -> str:
        return f"{self.container}.{self.key}" if self.key else self.container

    @classmethod
    def of(cls, text: str) -> "Place":
        container, _, key = str(text).partition(".")
        return cls(container, key)


def is_place(value: Any) -> bool:
    return isinstance(value, str) or type(value).__module__.startswith("anndata.acc")


def _from_accessor(accessor: Any) -> Place:
    from anndata import acc

    inner = getattr(accessor, "acc", accessor)
    if any(getattr(inner, name, None) is not None for name in ("scope", "frame_acc")):
        raise ValueError(
            f"{accessor!r} points into another object within this AnnData. Pass that object "
            "itself, or copy the values to a layer, obs or var."
        )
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


def exists(adata: AnnData, place: Place) -> bool:
    return place.key in keys(adata, place.container)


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
        frame = getattr(adata, place.container)
        frame = frame if isinstance(frame, pd.DataFrame) else frame[[place.key]].to_memory()
        return frame[place.key]
    return getattr(adata, place.container)[place.key]


def in_memory(value: Any) -> Any:
    """A small element that may have been opened lazily."""
    if hasattr(value, "compute"):
        return value.compute()
    return value.to_memory() if hasattr(value, "to_memory") else value


def loaded(value: Any) -> Any:
    """A small element, or a nested dict of them, in memory."""
    if isinstance(value, dict):
        return {key: loaded(each) for key, each in value.items()}
    return in_memory(value)


def read_record(adata: AnnData, key: str) -> dict[str, Any]:
    """A dict from `.uns` with its arrays in memory, or an empty one."""
    record = adata.uns.get(key)
    return loaded(record) if isinstance(record, dict) else {}
