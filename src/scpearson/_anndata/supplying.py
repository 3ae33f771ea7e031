"""From supplied means and dispersions to a model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._blocks.summary import Summary
from .._kernels.compilation import Array
from .._models.model import Status
from .._models.supplied import Supplied
from . import arguments
from .arguments import Entries
from .designs import PendingDesign, read_design
from .fitting import open_counts
from .places import Place, is_place
from .reuse import LoadedModel, mean_matrix
from .schema import ModelRecord


@dataclass(frozen=True)
class Supply:
    fitted: LoadedModel
    design: PendingDesign | None
    extras: dict[Place, Any]  # what must be stored because it was not given as a place
    sources: dict[str, str]  # where the caller had the parameters

    def as_fit(self, found: Supplied, genes: Array, summary: Summary) -> ModelRecord:
        """The model of all genes, given what a pass has `found` out about some."""
        counts, model, settings = self.fitted
        status = np.full(model.status.shape, Status.not_fitted, np.int8)
        status[:, genes] = found.status
        model = replace(model, size_factors=found.size_factors, design=found.design, status=status)
        totals = summary["cell totals"], summary["gene totals"][0, counts.columns]
        return ModelRecord(model, settings, *totals, counts.matrix.shape[1], self.extras)


def _source(given: Any, found: Entries | pd.Series) -> str:
    if np.isscalar(given) and not is_place(given):
        return str(given)
    return arguments.describe(given, found.place if isinstance(found, Entries) else found.name)


def read_supply(
    adata: AnnData,
    genes: Array,
    *,
    use: Any,
    mean: Any,
    phi: Any,
    theta: Any,
    design: Any,
    rank: Any,
    clip: float | None,
    allow_fractional: bool,
    n_jobs: int | None,
) -> Supply:
    kind, dispersion = arguments.one_dispersion(phi, theta)
    if (design is None) == (rank is None):
        raise ValueError(
            "Means do not reveal how many parameters were fitted. Give exactly one of `design` "
            "(that of the fit) and `rank` (their number per gene; 0 if the means are known)."
        )
    pending = None if design is None else read_design(adata, design)
    counts = open_counts(adata, "X" if use is None else use, allow_fractional, n_jobs)
    extras: dict[Place, Any] = {}

    def keep(entries: Entries, name: str) -> str:
        # Only layers and X follow the genes when those are reordered or dropped.
        follows = entries.place is not None and entries.place.container != "obsm"
        place = entries.place if follows else Place("layers", name)
        if place == ("layers", name):
            extras[place] = entries.value
        return str(place)

    means = arguments.read_entries(adata, mean, "mean", "var")
    parameter_matrices = [mean_matrix(adata, means)]
    if isinstance(means, Entries):
        settings = {"mean": keep(means, "nb_mean")}
    else:
        settings, extras[Place("var", "nb_mean")] = (
            {"mean": "var.nb_mean"},
            arguments.numbers(means),
        )
    values = arguments.read_entries(adata, dispersion, kind, "var")
    if isinstance(values, Entries):
        parameter_matrices.append(values.matrix)
        settings[kind] = settings["entry_dispersion"] = keep(values, "nb_dispersion")
        gene_phi = np.full(adata.n_vars, np.nan)
    else:
        settings[kind] = _source(dispersion, values)
        gene_phi = arguments.gene_dispersions(adata, kind, dispersion, genes)
    model = Supplied(
        size_factors=np.ones(adata.n_obs),
        split=np.zeros(adata.n_obs, np.int32),
        phi=gene_phi[None],
        status=np.zeros((1, adata.n_vars), np.int8),
        floor=np.zeros(1),
        clip=np.full(1, clip or np.inf),
        design=None,
        rank=None if rank is None else arguments.whole_number(rank, "rank", 0),
        genes=np.arange(adata.n_vars),
        mean_place=parameter_matrices[0].place,
        dispersion_place=parameter_matrices[-1].place,
        kind=kind,
    )
    described = {
        "method": "supplied",
        "use": counts.matrix.place,
        "allow_fractional": counts.allows_fractional,
        "design": "" if pending is None else pending.text,
        **settings,
    }
    sources = {"mean": _source(mean, means), kind: _source(dispersion, values)}
    counts = replace(counts, parameter_matrices=tuple(parameter_matrices))
    return Supply(LoadedModel(counts, model, described), pending, extras, sources)
