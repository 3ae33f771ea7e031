"""Arguments that may be a place, an array, a pandas object or a scalar."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._blocks.matrices import Matrix, open_matrix
from .._blocks.resources import require_memory
from .._kernels.compilation import Array
from .._kernels.counts import LARGEST
from .._models.supplied import dispersion_range, phi_of
from .places import Place, in_memory, is_place, locate, parse, read, suggest

_NOUNS = {"obs": "cell", "var": "gene"}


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
            f"{what} cannot be matched by name, because {noun} names repeat. Make them unique."
        )
    positions = index.astype(str).get_indexer(names)
    if (missing := positions < 0).any():
        raise ValueError(
            f"{what} is matched by name, and lacks {missing.sum():,} {noun}s, such as "
            f"{names[missing][0]!r}. Index it by {noun} name, or pass an array in the right order."
        )
    return positions


def aligned(adata: AnnData, value: Any, argument: str, axis: str) -> Any:
    """A pandas object with its rows in the order of `axis`."""
    names = getattr(adata, f"{axis}_names")
    if value.index.equals(names):
        return value
    return value.iloc[positions_in(value.index, names, f"`{argument}`", _NOUNS[axis])]


def vector(adata: AnnData, value: Any, argument: str, axis: str) -> pd.Series:
    """One value per cell or per gene, named after where it came from."""
    if is_place(value):
        place = parse(value, argument, (axis,))
        return read(adata, place).rename(str(place))
    if isinstance(value, pd.Series):
        return aligned(adata, value, argument, axis).rename(f"`{argument}`")
    length, value = getattr(adata, f"n_{axis}s" if axis == "var" else "n_obs"), in_memory(value)
    if np.shape(value) in ((length, 1), (1, length)):
        value = np.asarray(value).ravel()
    if np.shape(value) not in ((), (length,)):
        raise ValueError(
            f"`{argument}` needs one value per {_NOUNS[axis]} ({length:,}), "
            f"but has shape {np.shape(value)}."
        )
    return pd.Series(np.full(length, value) if np.ndim(value) == 0 else value, name=f"`{argument}`")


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
            f"first {names[~valid][0]!r}. Mend those values, or leave those {noun}s out."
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


def read_labels(adata: AnnData, value: Any, argument: str) -> Labels:
    if value is None:
        return Labels(np.zeros(adata.n_obs, np.int32), [], "")
    series = vector(adata, value, argument, "obs")
    require_complete(series)
    codes, names = pd.factorize(series, sort=True)
    if len(names) > max(adata.n_obs / 2, 10):
        raise ValueError(
            f"{series.name} has {len(names):,} values among {adata.n_obs:,} cells, and each would "
            f"get a model of its own. `{argument}` needs a column that labels samples or batches."
        )
    return Labels(
        codes.astype(np.int32), [str(name) for name in names], describe(value, series.name)
    )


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


def read_mask(adata: AnnData, value: Any) -> Array:
    """The positions of the genes to use."""
    if value is None:
        return np.arange(adata.n_vars)
    series = vector(adata, value, "mask", "var")
    if series.isna().any() or pd.api.types.infer_dtype(series.astype(object)) != "boolean":
        raise TypeError(
            f"A mask is True for each gene to use and False for the others. {series.name} is not."
        )
    if not (mask := series.to_numpy(bool)).any():
        raise ValueError(f"{series.name} leaves no gene. A mask is True for the genes to use.")
    return np.flatnonzero(mask)


def read_genes(adata: AnnData, genes: Any) -> Array:
    """The positions of genes given by name or as a mask. A repeated name gives all its genes."""
    if genes is None:
        return np.arange(adata.n_vars)
    names = pd.Index(genes if pd.api.types.is_list_like(genes) else [genes])
    if names.inferred_type == "boolean":
        return read_mask(adata, genes)
    if not all(isinstance(name, str) for name in names):
        raise TypeError("Give genes by name, such as `adata.var_names[:10]`, or as a boolean mask.")
    positions, missing = adata.var_names.get_indexer_non_unique(names)
    if len(missing):
        name = names[missing[0]]
        raise KeyError(
            f"{name!r} is not in `adata.var_names`. {suggest(str(name), adata.var_names)}"
        )
    if not len(positions):
        raise ValueError("`genes` is empty. Name at least one gene, or pass None for all.")
    return positions


def one_dispersion(phi: Any, theta: Any) -> tuple[str, Any]:
    if (phi is None) == (theta is None):
        raise ValueError(
            "Give exactly one of `phi` (variance μ + φμ², PyDESeq2's dispersion) and `theta` "
            "(variance μ + μ²/θ, as in scVI and scanpy)."
        )
    return ("phi", phi) if theta is None else ("theta", theta)


def gene_dispersions(adata: AnnData, kind: str, value: Any, genes: Any = slice(None)) -> Array:
    """φ per gene. Only `genes` need to have a valid one."""
    series = vector(adata, value, kind, "var")
    phi = phi_of(numbers(series), kind)
    require_all(
        ~np.isnan(phi[genes]), adata.var_names[genes], series.name, "gene", dispersion_range(kind)
    )
    return phi


class Entries(NamedTuple):
    """A value for every cell and gene."""

    matrix: Matrix
    value: Any
    place: Place | None  # None if it was passed as an object


def read_entries(adata: AnnData, value: Any, argument: str, axis: str) -> Entries | pd.Series:
    """A matrix if `value` is or names one, and otherwise a vector along `axis`."""
    place = (
        locate(adata, value, argument, ("layers", axis, "X", "obsm")) if is_place(value) else None
    )
    if place is not None and place.container == axis:
        return vector(adata, str(place), argument, axis)
    value = value if place is None else read(adata, place)
    if isinstance(value, pd.DataFrame):
        value = aligned(adata, aligned(adata, value, argument, "obs").T, argument, "var").T
        value = value.to_numpy(na_value=np.nan) if value.isna().any(axis=None) else value.to_numpy()
    if np.shape(value) == adata.shape:
        value = np.asarray(value) if isinstance(value, list | tuple) else value
        if sparse.issparse(value) and value.format not in ("csr", "csc"):  # All a layer can be.
            value = value.tocsr()
        return Entries(open_matrix(value, str(place or f"`{argument}`")), value, place)
    if np.ndim(value) == 2 and 1 not in np.shape(value):
        raise ValueError(
            f"`{argument}` has shape {np.shape(value)}, but cells × genes is {adata.shape}."
        )
    return vector(adata, value, argument, axis)


def read_matrix(adata: AnnData, use: Any) -> tuple[Matrix, Array | None]:
    """The matrix at `use` and, if it has other genes than `adata`, where ours are in it."""
    place = parse(use, "use", ("layers", "X", "raw"))
    matrix = open_matrix(read(adata, place), str(place))
    if place.container != "raw" or adata.raw.var_names.equals(adata.var_names):
        return matrix, None
    if len(lacking := adata.var_names.difference(adata.raw.var_names)):
        raise ValueError(
            f"`adata.raw` lacks {len(lacking):,} genes, such as {lacking[0]!r}. If genes were "
            "renamed, restore their names, or work on `adata.raw.to_adata()`."
        )
    return matrix, positions_in(adata.raw.var_names, adata.var_names, "`adata.raw`", "gene")
