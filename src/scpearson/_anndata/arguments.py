"""Arguments that may be a place, an array, a pandas object or a scalar."""

from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._blocks.resources import require_memory
from .._kernels.compilation import Array
from .._kernels.counts import LARGEST
from .._models.supplied import dispersion_range, phi_of
from .places import in_memory, is_place, keys, parse, read, suggest

_NOUNS = {"obs": "cell", "var": "gene"}


def flag(value: Any, argument: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{argument}` must be True or False, not {value!r}.")
    return bool(value)


def choice(value: Any, argument: str, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(
            f"`{argument}` must be one of {', '.join(map(repr, allowed))}, not {value!r}."
        )
    return value


def whole_number(value: Any, argument: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{argument}` must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def number(value: Any, argument: str, low: float, high: float, ends: str = "[]") -> float:
    """`ends` says which of the bounds are allowed, as in interval notation."""
    valid = isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high
    if not valid or (value == low and ends[0] == "(") or (value == high and ends[1] == ")"):
        raise ValueError(
            f"`{argument}` must be a number in {ends[0]}{low}, {high}{ends[1]}, not {value!r}."
        )
    return float(value)


def read_clip(clip: Any) -> float | None:
    return None if clip is None else number(clip, "clip", 0, np.inf, "(]")


def float_dtype(dtype: Any) -> np.dtype:
    return np.dtype(choice(np.dtype(dtype).name, "dtype", ("float32", "float64")))


def require_room_for_layer(shape: tuple[int, int], dtype: Any, advice: str) -> None:
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    require_memory(size, f"A dense {shape[0]:,} × {shape[1]:,} matrix of {np.dtype(dtype)}", advice)


def positions_in(index: pd.Index, names: pd.Index, what: str, noun: str) -> Array:
    """Where each of `names` is in `index`."""
    if index.equals(names):
        return np.arange(len(names))
    if not index.is_unique or not names.is_unique:
        raise ValueError(
            f"{what} cannot be matched by name, because {noun} names repeat. Make them unique, "
            "or pass an array in the right order."
        )
    positions = index.astype(str).get_indexer(names)
    if (missing := positions < 0).any():
        advice = f"Index it by {noun} name, or pass an array in the right order."
        if noun == "gene":
            advice += " If only some genes were fitted, name them with `mask`."
        raise ValueError(
            f"{what} is matched by name, and lacks {missing.sum():,} {noun}s, such as "
            f"{names[missing][0]!r}. {advice}"
        )
    return positions


def aligned(adata: AnnData, value: Any, argument: str, axis: str) -> Any:
    """A pandas object with its rows in the order of `axis`."""
    names = getattr(adata, f"{axis}_names")
    if value.index.equals(names):
        return value
    return value.iloc[positions_in(value.index, names, f"`{argument}`", _NOUNS[axis])]


def vector(
    adata: AnnData, value: Any, argument: str, axis: str, only: Array | None = None
) -> pd.Series:
    """One value per cell or per gene, named after where it came from.

    If values are needed at `only` some positions, the others may be left out, and become NaN.
    """
    if is_place(value):
        place = parse(value, argument, (axis,))
        return read(adata, place).rename(str(place))
    names = getattr(adata, f"{axis}_names")
    if not isinstance(value, pd.Series):
        value = in_memory(value)
        value = np.asarray(value).ravel() if np.ndim(value) == 2 and 1 in np.shape(value) else value
    if only is not None and np.ndim(value) == 1 and len(only) <= len(value) < len(names):
        if isinstance(value, pd.Series):
            value = value.iloc[
                positions_in(value.index, names[only], f"`{argument}`", _NOUNS[axis])
            ]
        if len(value) == len(only):
            value = pd.Series(np.asarray(value), only).reindex(range(len(names))).to_numpy()
    if isinstance(value, pd.Series):
        return aligned(adata, value, argument, axis).rename(f"`{argument}`")
    if np.shape(value) not in ((), (len(names),)):
        raise ValueError(
            f"`{argument}` needs one value per {_NOUNS[axis]} ({len(names):,}), "
            f"but has shape {np.shape(value)}."
        )
    value = np.full(len(names), value) if np.ndim(value) == 0 else value
    return pd.Series(value, name=f"`{argument}`")


def numbers(series: pd.Series) -> Array:
    try:
        return series.astype("Float64" if series.dtype == object else series.dtype).to_numpy(
            np.float64, na_value=np.nan, copy=True
        )
    except (TypeError, ValueError):
        raise TypeError(f"{series.name} must hold numbers, not {series.dtype} values.") from None


def require_all(valid: Array, names: pd.Index, source: Any, noun: str, rule: str) -> None:
    if not valid.all():
        raise ValueError(
            f"{rule}, but {source} breaks that for {np.count_nonzero(~valid):,} {noun}(s), "
            f"first {names[~valid][0]!r}. Fix those values, or leave those {noun}s out."
        )


def require_complete(series: pd.Series) -> None:
    if n_missing := int(series.isna().sum()):
        raise ValueError(
            f"{series.name} is missing for {n_missing:,} cell(s). Fill it in, or drop those cells."
        )


class Labels(NamedTuple):
    codes: Array
    names: list[str]  # none if there are no labels
    source: str


def _names_columns(adata: AnnData, value: Any) -> bool:
    """Whether a list names obs columns, rather than holding a label for each cell."""
    if not isinstance(value, list | tuple) or not value or not all(map(is_place, value)):
        return False
    return len(value) != adata.n_obs or set(value) <= set(keys(adata, "obs"))


def _columns(adata: AnnData, value: Any, argument: str) -> list[tuple[Any, pd.Series]]:
    given = list(value) if _names_columns(adata, value) else [value]
    return [(each, vector(adata, each, argument, "obs")) for each in given]


def read_groups(adata: AnnData, value: Any, argument: str) -> Labels:
    """From one obs column or array, or the combinations of several. A missing label gives −1."""
    columns = _columns(adata, value, argument)
    codes = np.zeros(adata.n_obs, np.int64)
    for _, column in columns:
        own, levels = pd.factorize(column, sort=True)
        pairs = np.where((codes < 0) | (own < 0), np.nan, codes * len(levels) + own)
        codes, combinations = pd.factorize(pairs, sort=True)
    examples = np.empty(len(combinations) + 1, int)  # The last is for the missing.
    examples[codes] = np.arange(adata.n_obs)
    parts = (map(str, column.iloc[examples[:-1]]) for _, column in columns)
    source = ", ".join(describe(given, column.name) for given, column in columns)
    return Labels(codes.astype(np.int32), list(map(", ".join, zip(*parts, strict=True))), source)


def read_labels(adata: AnnData, value: Any, argument: str) -> Labels:
    """Groups that each get a model: every cell must be in one, and they must be few."""
    if value is None:
        return Labels(np.zeros(adata.n_obs, np.int32), [], "")
    for _, column in _columns(adata, value, argument):
        require_complete(column)
    labels = read_groups(adata, value, argument)
    if len(labels.names) > max(adata.n_obs / 2, 10):
        raise ValueError(
            f"`{argument}` has {len(labels.names):,} values among {adata.n_obs:,} cells, and each "
            "would get a model of its own. It needs a column that labels samples or batches."
        )
    return labels


def read_cells(adata: AnnData, value: Any, argument: str) -> Array:
    series = vector(adata, value, argument, "obs")
    if series.isna().any() or pd.api.types.infer_dtype(series.astype(object)) != "boolean":
        raise TypeError(
            f"{series.name} must be True for each cell to use, and False for the others."
        )
    return series.to_numpy(bool)


def describe(value: Any, place: Any) -> str:
    """How an argument is recorded in `.uns`."""
    return str(place) if is_place(value) else "" if value is None else "array"


def read_size_factors(adata: AnnData, value: Any) -> tuple[Array | None, str]:
    if value is None:
        return None, ""
    series = vector(adata, value, "size_factors", "obs")
    size = numbers(series)
    rule = f"Size factors must lie between {1 / LARGEST:g} and {LARGEST:g}, or be 0"
    valid = (size == 0) | ((size >= 1 / LARGEST) & (size <= LARGEST))
    require_all(valid, adata.obs_names, series.name, "cell", rule)
    return size, describe(value, series.name)


def resolve_size_factors(adata: AnnData, given: Array | None, cell_totals: Array) -> Array:
    """The size factors, once the counts have been read."""
    if given is None:
        return cell_totals
    rule = "Only a cell without counts may have size factor 0"
    require_all((given > 0) | (cell_totals == 0), adata.obs_names, "`size_factors`", "cell", rule)
    return given


def one_dispersion(phi: Any, theta: Any) -> tuple[str, Any]:
    if (phi is None) == (theta is None):
        raise ValueError(
            "Give exactly one of `phi` (variance μ + φμ², PyDESeq2's dispersion) and `theta` "
            "(variance μ + μ²/θ, as in scVI and scanpy)."
        )
    return ("phi", phi) if theta is None else ("theta", theta)


def gene_dispersions(adata: AnnData, kind: str, value: Any, genes: Array | None = None) -> Array:
    """φ per gene. Only `genes` need to have a valid one."""
    series = vector(adata, value, kind, "var", genes)
    phi, needed = phi_of(numbers(series), kind), slice(None) if genes is None else genes
    names = adata.var_names[needed]
    require_all(~np.isnan(phi[needed]), names, series.name, "gene", dispersion_range(kind))
    return phi


def read_amplification(adata: AnnData, value: Any, batch: Labels) -> Array:
    """For each cell: from a number, an obs column or array, or a dict with one for each batch."""
    if isinstance(value, Mapping):
        by_name = {str(name): each for name, each in value.items()}
        if not batch.names or set(batch.names) - set(by_name):
            raise ValueError(
                "A dict as `amplification` needs `batch` or `split_by`, and a number for each of "
                f"their labels. {suggest('', batch.names)}"
            )
        value = np.array([by_name[name] for name in batch.names])[batch.codes]
    if isinstance(value, Real):
        value = number(value, "amplification", 1, LARGEST)
    series = vector(adata, value, "amplification", "obs")
    values, rule = numbers(series), f"An amplification must lie between 1 and {LARGEST:g}"
    require_all((values >= 1) & (values <= LARGEST), adata.obs_names, series.name, "cell", rule)
    return values


def amplification_by_batch(values: Array, batch: Labels) -> Array:
    by_batch = np.ones(batch.codes.max() + 1)
    by_batch[batch.codes] = values
    if (differs := by_batch[batch.codes] != values).any():
        where = (
            f"batch {batch.names[batch.codes[differs.argmax()]]!r}" if batch.names else "the data"
        )
        raise ValueError(
            f"`amplification` differs within {where}. Give each protocol its own batch."
        )
    return by_batch
