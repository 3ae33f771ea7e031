"""What every public function does on the way in and on the way out."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import wraps
from inspect import signature
from os import PathLike
from typing import Any, ParamSpec, TypeVar

from anndata import AnnData

from .._blocks.counts import CountError, Counts, Reader
from .._blocks.files import stamps_of
from .._blocks.iteration import EntryError
from .._blocks.matrices import open_matrix
from .._blocks.passes import keeping_copies
from .._blocks.resources import serial_blas
from .places import Place, in_memory, keys, read

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# scanpy's keywords, and ours that may stand for them.
_OUR_KEYWORDS = {
    "layer": ("use=",),
    "use_raw": ('use="raw"',),
    "batch_key": ("batch=", "split_by=", "by="),
    "mask_var": ("mask=",),
    "key_added": ("out=",),
    "n_pcs": ("n_comps=",),
    "random_state": ("rng=",),
    "inplace": ("out=True",),
    "copy": ("out=True",),
}


def require_anndata(adata: Any) -> None:
    if hasattr(adata, "mod"):
        raise TypeError("This is a MuData. Pass one modality, such as `mdata['rna']`.")
    if hasattr(adata, "tables"):
        raise TypeError("This is a SpatialData. Pass its table, such as `sdata.tables['table']`.")
    if isinstance(adata, str | PathLike):
        raise TypeError(
            'Expected an AnnData, not a path. Open it with `anndata.read_h5ad(path, backed="r")`.'
        )
    items = adata.values() if isinstance(adata, dict) else adata
    is_list = isinstance(adata, list | tuple | dict) and any(
        isinstance(each, AnnData | str | PathLike) for each in items
    )
    if is_list or hasattr(adata, "adatas"):  # as an AnnCollection has
        raise TypeError(
            "Expected one AnnData, not several. Join them with `anndata.concat`. That loads no "
            "counts if the files are opened lazily: "
            "`anndata.concat([anndata.experimental.read_lazy(path) for path in paths])`."
        )
    if not isinstance(adata, AnnData):
        raise TypeError(
            f"Expected an AnnData, not a {type(adata).__name__}. Wrap it: `AnnData(counts)`."
        )
    if 0 in adata.shape:
        raise ValueError(
            f"The AnnData has shape {adata.shape}. It needs at least one cell and gene."
        )


def _places_with_counts(adata: AnnData, other_than: str) -> list[str]:
    """Judged by their first rows."""
    found = []
    layers = (Place("layers", key) for key in keys(adata, "layers"))
    for place in (*layers, Place("X"), Place("raw")):
        with suppress(ValueError, TypeError):
            if str(place) != other_than:
                head = open_matrix(in_memory(read(adata, place)[:500]), str(place))
                if Counts(head, 1, Reader(head.place, False)).run()["cell totals"].any():
                    found.append(str(place))
    return found


def _explain(error: EntryError, adata: AnnData) -> ValueError:
    genes = adata.raw.var_names if error.place == "raw" else adata.var_names
    cell, gene = repr(str(adata.obs_names[error.row])), repr(str(genes[error.column]))
    message = error.template.format(place=error.place, cell=cell, gene=gene)
    if isinstance(error, CountError) and (found := _places_with_counts(adata, error.place)):
        message += (
            " There seem to be counts in " + " and ".join(f"use={each!r}" for each in found) + "."
        )
    return ValueError(message)


def _refuse_scanpy_keyword(function: str, keyword: str, parameters: Collection[str]) -> None:
    ours = [each for each in _OUR_KEYWORDS[keyword] if each.partition("=")[0] in parameters]
    advice = f"Use `{ours[0]}`." if ours else f"It takes: {', '.join(parameters)}."
    if keyword in ("inplace", "copy") and not ours:
        advice = "To leave the AnnData as it is, pass `adata.copy()`."
    raise TypeError(f"{function}() has no `{keyword}=`, unlike scanpy's functions. {advice}")


def public(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Check the call, keep BLAS on our threads, and name bad entries by cell and gene.

    The copies that its passes make of slow input end with the call.
    """
    parameters = list(signature(function).parameters)

    @wraps(function)
    def guarded(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        adata: Any = arguments[0] if arguments else keywords.get(parameters[0])
        require_anndata(adata)
        for keyword in keywords:
            if keyword in _OUR_KEYWORDS and keyword not in parameters:
                _refuse_scanpy_keyword(function.__name__, keyword, parameters)
        if adata.file.is_open:  # Before anndata reads from a changed file, and fails obscurely.
            stamps_of(adata.file["/"])
        try:
            with serial_blas(), keeping_copies():
                return function(*arguments, **keywords)
        except EntryError as error:
            raise _explain(error, adata) from None

    return guarded
