"""Arguments that choose genes, and those with a value for every cell and gene."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique
from scipy import sparse

from .._blocks.counts import Counts, Reader
from .._blocks.matrices import Matrix, open_matrix
from .._blocks.resources import count_threads
from .._kernels.compilation import Array
from .arguments import aligned, positions_in, vector
from .places import Place, annotations, is_place, keys, locate, parse, read, suggest

GENE_EXPRESSION = "Gene Expression"  # as Cell Ranger marks genes beside antibodies and guides
_UNSTATED = "", "nan", "NaN", "NA", "<NA>", "None"  # what becomes of a missing value as text


def expression_features(holder: Any) -> Array:
    """Marks the genes of an AnnData or its raw: all but those of a stated other `feature_types`.

    An outer `concat` leaves types missing. If all stated types are others, as peaks are, and
    those are the most, then they are what there is to analyse.
    """
    if "feature_types" in keys(holder, "var"):
        types = annotations(holder, "var")["feature_types"]
        is_gene, is_unstated = types.isin([GENE_EXPRESSION]), types.isna() | types.isin(_UNSTATED)
        if is_gene.any() or is_unstated.mean() > 0.5:
            return (is_gene | is_unstated).to_numpy(bool)
    return np.ones(holder.shape[1], bool)


def among_genes(adata: AnnData, positions: Array) -> Array:
    """Without antibodies and guides, unless there is no gene among these features."""
    genes = positions[expression_features(adata)[positions]]
    return genes if len(genes) else positions


def gene_labels(adata: AnnData, gene_symbols: Any) -> pd.Index:
    """What the user calls each gene. One without a symbol keeps its name."""
    if gene_symbols is None:
        return adata.var_names
    symbols = vector(adata, gene_symbols, "gene_symbols", "var").astype(object)
    return pd.Index(np.where(symbols.isna(), adata.var_names, symbols).astype(str))


def _advice_on_unknown(adata: AnnData, name: str, labels: pd.Index) -> str:
    for column, values in annotations(adata, "var").items():
        if values.dtype.kind == "O" and values.isin([name]).any():
            return (
                f"It is in `adata.var[{column!r}]`. In `get` and `pl`, pass "
                f"gene_symbols={column!r}; for a `mask`, use that column's `.isin(...)`."
            )
    return suggest(name, labels)


def _positions_of(adata: AnnData, names: pd.Index, gene_symbols: Any) -> Array:
    labels = gene_labels(adata, gene_symbols)
    positions, missing = labels.get_indexer_non_unique(names)
    if len(missing):
        name = str(names[missing[0]])
        where = "`adata.var_names`" if gene_symbols is None else f"`adata.var[{gene_symbols!r}]`"
        raise KeyError(f"{name!r} is not in {where}. {_advice_on_unknown(adata, name, labels)}")
    return positions


def listed_names(mask: Any) -> pd.Index | None:
    """The gene names, if a mask is a list of them."""
    mask = np.asarray(mask) if hasattr(mask, "dims") else mask
    if is_place(mask) or not pd.api.types.is_list_like(mask) or np.ndim(list(mask)) != 1:
        return None
    return names if (names := pd.Index(list(mask))).inferred_type == "string" else None


def read_mask(adata: AnnData, value: Any) -> Array:
    """The ascending positions of the genes to use."""
    if value is None:
        return np.arange(adata.n_vars)
    if (names := listed_names(value)) is not None:
        return np.unique(_positions_of(adata, names, None))
    if isinstance(value, str) and value in adata.var_names and value not in keys(adata, "var"):
        return _positions_of(adata, pd.Index([value]), None)
    series = vector(adata, value, "mask", "var")
    if series.isna().any() or pd.api.types.infer_dtype(series.astype(object)) != "boolean":
        raise TypeError(
            "A mask is a list of gene names, or True for each gene to use and False for the "
            f"others. {series.name} is neither."
        )
    if not (mask := series.to_numpy(bool)).any():
        raise ValueError(f"{series.name} leaves no gene. A mask is True for the genes to use.")
    return np.flatnonzero(mask)


def read_genes(adata: AnnData, genes: Any, gene_symbols: Any = None) -> Array:
    """The positions of genes given by name or as a mask. A repeated name gives all its genes."""
    if genes is None:
        return np.arange(adata.n_vars)
    genes = np.asarray(genes) if hasattr(genes, "dims") else genes  # a column of a lazy var
    names = pd.Index(list(genes) if pd.api.types.is_list_like(genes) else [genes])
    if names.inferred_type == "boolean":
        return read_mask(adata, genes)
    if not all(isinstance(name, str) for name in names):
        raise TypeError("Give genes by name, such as `adata.var_names[:10]`, or as a boolean mask.")
    if not len(names):
        raise ValueError("`genes` is empty. Name at least one gene, or pass None for all.")
    return _positions_of(adata, names, gene_symbols)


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
    if "_index" in keys(adata.raw, "var"):  # as SeuratDisk writes it
        way_out = (
            "Its names are in the column '_index'. Work on `raw = adata.raw.to_adata()`, after "
            "`raw.var_names = list(raw.var.pop('_index'))`."
        )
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
    reader = Reader(matrix.place, bool(allow_fractional), advice, columns)
    return Counts(matrix, count_threads(n_jobs), reader)


def column_names(adata: AnnData, counts: Counts) -> pd.Index:
    """The names of all columns of the count matrix, which in raw may be more than the genes."""
    if counts.matrix.shape[1] == adata.n_vars:
        return adata.var_names[np.argsort(counts.columns)]
    return adata.raw.var_names
