"""Arguments with a value for every cell and gene."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique
from scipy import sparse

from .._blocks.counts import Counts
from .._blocks.matrices import Matrix, open_matrix
from .._blocks.resources import count_threads
from .._kernels.compilation import Array
from .arguments import aligned, positions_in, vector
from .places import Place, is_place, locate, parse, read


class Entries(NamedTuple):
    matrix: Matrix
    value: Any
    place: Place | None  # None if it was passed as an object


def _from_frame(adata: AnnData, frame: pd.DataFrame, argument: str, genes: Array) -> Array:
    frame = aligned(adata, frame, argument, "obs")
    if frame.shape[1] >= adata.n_vars:
        genes = np.arange(adata.n_vars)
    frame = frame.iloc[
        :, positions_in(frame.columns, adata.var_names[genes], f"`{argument}`", "gene")
    ]
    return frame.to_numpy(na_value=np.nan) if frame.isna().any(axis=None) else frame.to_numpy()


def _widened(values: Any, genes: Array, n_genes: int) -> Any:
    """With columns for the other genes, which are never read and take no memory."""
    if hasattr(values, "compute"):
        return values[:, np.searchsorted(genes, np.arange(n_genes)).clip(max=len(genes) - 1)]
    narrow = sparse.csr_matrix(values)
    buffers = narrow.data, genes[narrow.indices], narrow.indptr
    return sparse.csr_matrix(buffers, shape=(narrow.shape[0], n_genes))


def _is_transposed(adata: AnnData, value: Any, genes: Array) -> bool:
    if isinstance(value, pd.DataFrame):
        are_cells = (each.astype(str).isin(adata.obs_names).all() for each in value.axes)
        return list(are_cells) == [False, True]
    shapes = adata.shape, (adata.n_obs, len(genes))
    return np.shape(value) not in shapes and np.shape(value)[::-1] in shapes


def read_entries(
    adata: AnnData, value: Any, argument: str, axis: str, genes: Array | None = None
) -> Entries | pd.Series:
    """A matrix if `value` is or names one, and otherwise a vector along `axis`.

    It may hold all genes, or only the given `genes`.
    """
    needed = np.arange(adata.n_vars) if genes is None else genes
    containers = "layers", axis, "X", "obsm"
    place = locate(adata, value, argument, containers) if is_place(value) else None
    if place is not None and place.container == axis:
        return vector(adata, str(place), argument, axis)
    value = value if place is None else read(adata, place)
    if np.ndim(value) == 2 and 1 not in np.shape(value) and _is_transposed(adata, value, needed):
        raise ValueError(
            f"`{argument}` has genes as rows, as tables from R do, but cells or samples must be "
            "the rows. Transpose it with `.T`."
        )
    if isinstance(value, pd.DataFrame):
        value = _from_frame(adata, value, argument, needed)
    if np.shape(value) == (adata.n_obs, len(needed)) != adata.shape:
        value = _widened(value, needed, adata.n_vars)
    if np.shape(value) == adata.shape:
        value = np.asarray(value) if isinstance(value, list | tuple) else value
        if sparse.issparse(value) and value.format not in ("csr", "csc"):  # All a layer can be.
            value = value.tocsr()
        return Entries(open_matrix(value, str(place or f"`{argument}`")), value, place)
    if np.ndim(value) == 2 and 1 not in np.shape(value):
        raise ValueError(
            f"`{argument}` has shape {np.shape(value)}, but cells × genes is {adata.shape}."
        )
    return vector(adata, value, argument, axis, genes if axis == "var" else None)


def _positions_in_raw(adata: AnnData) -> Array | None:
    raw, names = adata.raw.var_names, adata.var_names
    if raw.equals(names) or (len(raw) == len(names) and make_index_unique(raw).equals(names)):
        return None
    way_out = "Work on `adata.raw.to_adata()` instead."
    if len(unclear := names[names.isin(raw[raw.duplicated()]) | names.duplicated()]):
        raise ValueError(
            f"Genes are found in `adata.raw` by name, and {unclear[0]!r} is repeated. {way_out}"
        )
    if len(lacking := names.difference(raw)):
        raise ValueError(
            f"`adata.raw` lacks {len(lacking):,} genes, such as {lacking[0]!r}, as after genes "
            f"were renamed. {way_out}"
        )
    return raw.get_indexer_non_unique(names)[0]


def read_matrix(adata: AnnData, use: Any) -> tuple[Matrix, Array | None]:
    """The matrix at `use` and, if it has other genes than `adata`, where ours are in it."""
    place = parse(use, "use", ("layers", "X", "raw"))
    matrix = open_matrix(read(adata, place), str(place))
    return matrix, _positions_in_raw(adata) if place.container == "raw" else None


def open_counts(
    adata: AnnData, use: Any, allow_fractional: bool, n_jobs: int | None, advice: str = ""
) -> Counts:
    matrix, columns = read_matrix(adata, use)
    fractional, n_threads = bool(allow_fractional), count_threads(n_jobs)
    return Counts.of(matrix, n_threads, allow_fractional=fractional, columns=columns, advice=advice)


def column_names(adata: AnnData, counts: Counts) -> pd.Index:
    """The names of all columns of the count matrix, which in raw may be more than the genes."""
    if counts.matrix.shape[1] == adata.n_vars:
        return adata.var_names[np.argsort(counts.columns)]
    return adata.raw.var_names
