"""From supplied means and dispersions to a model. Nothing here writes."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._blocks.counts import Counts
from .._kernels.compilation import Array
from .._models.supplied import Supplied, inspect_parameters
from . import arguments
from .designs import read_design
from .entries import Entries, read_entries
from .genes import listed_names
from .places import Place, is_place
from .reuse import LoadedModel, mean_matrix
from .schema import MEAN_TOTAL, ModelRecord
from .writing import Changes


class Supply(NamedTuple):
    fitted: LoadedModel  # whose settings say where the caller had the parameters
    record: ModelRecord


def _source(given: Any, found: Entries | pd.Series) -> str:
    if np.isscalar(given) and not is_place(given):
        return str(given)
    return arguments.describe(given, found.place if isinstance(found, Entries) else found.name)


def _home(found: Entries | pd.Series, name: str, inputs: Changes) -> str:
    """Where the model will find these values. Only layers, X and var follow dropped genes."""
    if isinstance(found, pd.Series):
        if found.name != f"var.{name}":
            inputs[Place("var", name)] = arguments.numbers(found)
        return f"var.{name}"
    if found.place is not None and found.place.container != "obsm":
        return str(found.place)
    inputs[Place("layers", name)] = found.value
    return f"layers.{name}"


def refuse_unclear_order(adata: AnnData, mask: Any, **values: Any) -> None:
    """An array for the genes of a list might be in the order of either the list or var."""
    names = listed_names(mask)
    if names is None or names.equals(adata.var_names[adata.var_names.isin(names)]):
        return
    for argument, value in values.items():
        if not isinstance(value, pd.Series | pd.DataFrame) and np.shape(value)[-1:] == names.shape:
            raise ValueError(
                f"`mask` lists genes in another order than `adata.var_names`, so the order of "
                f"`{argument}` is unclear. Pass it as a DataFrame or Series with gene names."
            )


def supply(
    adata: AnnData,
    counts: Counts,
    genes: Array,
    *,
    mean: Any,
    phi: Any,
    theta: Any,
    amplification: Any,
    design: Any,
    rank: Any,
    clip: float | None,
) -> Supply:
    kind, dispersion = arguments.one_dispersion(phi, theta)
    if (design is None) == (rank is None):
        raise ValueError(
            "Means do not reveal how many parameters were fitted. Give exactly one of `design` "
            "(that of the fit) and `rank` (their number per gene; 0 if the means are known)."
        )
    pending = None if design is None else read_design(adata, design)
    rank = None if rank is None else arguments.whole_number(rank, "rank", 0)
    amplification = arguments.read_amplification(amplification)
    means = read_entries(adata, mean, "mean", "var", genes)
    values = read_entries(adata, dispersion, kind, "var", genes)
    sources = {"mean": _source(mean, means), kind: _source(dispersion, values)}

    inputs: Changes = {}
    settings: dict[str, Any] = sources | {"mean": _home(means, "nb_mean", inputs)}
    matrices = [mean_matrix(adata, means)]
    if isinstance(values, Entries):
        matrices.append(values.matrix)
        settings[kind] = settings["entry_dispersion"] = _home(values, "nb_dispersion", inputs)
        gene_phi = np.full(adata.n_vars, np.nan)
    else:
        gene_phi = arguments.gene_dispersions(adata, kind, dispersion, genes)
    counts = replace(counts, parameter_matrices=tuple(matrices))
    found = inspect_parameters(counts, genes, kind)
    model = Supplied(
        size_factors=found.means.cells,
        split=np.zeros(adata.n_obs, np.int32),
        phi=gene_phi[None],
        status=found.status,
        floor=np.zeros(1),
        clip=np.full(1, clip or np.inf),
        amplification=amplification,
        design=None if pending is None else pending.build(found.means.cells > 0),
        rank=rank,
        n_observed=found.n_observed,
        mean_totals=found.means.genes,
        kind=kind,
    )
    totals = {
        Place("obs", "nb_total"): found.counts.cells,
        Place("var", "nb_total"): found.counts.genes,
    }
    settings |= {
        "method": "supplied",
        "use": counts.matrix.place,
        "allow_fractional": counts.allows_fractional,
        "size_factors": MEAN_TOTAL,
        "design": "" if pending is None else pending.text,
        "n_columns": counts.matrix.shape[1],
    }
    record = ModelRecord(model, settings, totals | inputs)
    return Supply(LoadedModel(counts, model, record.record | sources), record)
