"""What every public function does on the way in and on the way out."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, TypeVar

from anndata import AnnData

from .._blocks.counts import CountError, Counts
from .._blocks.matrices import open_matrix
from .._blocks.passes import EntryError
from .places import Place, in_memory, keys, read

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def require_anndata(adata: Any) -> None:
    if hasattr(adata, "mod"):
        raise TypeError("This is a MuData. Pass one modality, such as `mdata['rna']`.")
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
    for place in [
        *(Place("layers", key) for key in keys(adata, "layers")),
        Place("X"),
        Place("raw"),
    ]:
        with suppress(ValueError, TypeError):
            if str(place) != other_than:
                head = open_matrix(in_memory(read(adata, place)[:500]), str(place))
                if Counts.of(head, 1, allow_fractional=False).run()["cell totals"].any():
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


def public(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Check that the first argument is an AnnData, and name bad entries by cell and gene."""

    first = next(iter(signature(function).parameters))

    @wraps(function)
    def guarded(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        adata: Any = arguments[0] if arguments else keywords.get(first)
        require_anndata(adata)
        try:
            return function(*arguments, **keywords)
        except EntryError as error:
            raise _explain(error, adata) from None

    return guarded
