"""A stored model together with the counts that it belongs to."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._blocks.counts import Counts
from .._blocks.matrices import Matrix, open_matrix
from .._kernels.compilation import Array
from .._models.model import Model, Status
from .._models.supplied import Supplied, Totals, inspect_parameters
from . import schema
from .arguments import numbers
from .entries import Entries, open_counts, read_entries

_ROUNDING = 1e-11


class LoadedModel(NamedTuple):
    counts: Counts
    model: Model
    settings: dict[str, Any]

    def select(self, genes: Array) -> "LoadedModel":
        return LoadedModel(self.counts.select(genes), self.model.select(genes), self.settings)

    def cached(self) -> "LoadedModel":
        return self._replace(counts=self.counts.cached())

    def covered(self, genes: Array, names: pd.Index, *, strict: bool) -> Array:
        """Without the genes outside the mask of a supplied model. If `strict`, those are errors."""
        outside = self.model.status[0, genes] == Status.not_fitted
        if outside.all() or (strict and outside.any()):
            raise ValueError(
                f"{names[genes[outside][0]]!r} was outside the `mask` of the supplied model. Ask "
                "for genes within it."
            )
        return genes[~outside]

    @property
    def inputs(self) -> list[str]:
        """The places that no output may overwrite."""
        return [self.settings["use"], *(matrix.place for matrix in self.counts.matrices)]


def mean_matrix(adata: AnnData, mean: Entries | pd.Series) -> Matrix:
    if isinstance(mean, Entries):
        return mean.matrix
    return open_matrix(np.broadcast_to(numbers(mean), adata.shape), str(mean.name))


def _first_change(
    stored: dict[str, pd.Series], found: Totals, total: float, dropped: dict[str, bool]
) -> str:
    """Totals may fall only by what the dropped cells or genes held. Says where they do not."""
    for axis, other, noun, totals in (
        ("var", "obs", "gene", found.genes),
        ("obs", "var", "cell", found.cells),
    ):
        if (before := stored[axis]) is None or totals is None:
            continue
        loss, tolerance = before.to_numpy() - totals, _ROUNDING * before.to_numpy()
        changed = (-loss if dropped[other] else np.abs(loss)) > tolerance
        at = changed.argmax() if changed.any() else loss.argmax()
        known = dropped[other] and stored[other] is not None
        if changed.any() or (known and loss.sum() > total * (1 + _ROUNDING) - stored[other].sum()):
            return (
                f"{noun} {before.index[at]!r} totals {totals[at]:.12g}, not {before.iloc[at]:.12g}"
            )
    return ""


def _counts_changed(settings: dict[str, Any]) -> str:
    return (
        "The counts have changed since the fit. If they have only moved, say where with `use=`. "
        f"If not: {schema.refit_advice(settings)}"
    )


def _verify_counts(
    adata: AnnData, settings: dict[str, Any], counts: Counts, cell_totals: Any, gene_totals: Array
) -> None:
    n_columns = counts.matrix.shape[1]
    stored = {axis: schema.read_entry(adata, settings, axis, "total") for axis in ("obs", "var")}
    cell_totals = cell_totals if n_columns <= settings["n_columns"] else None
    dropped = {"obs": adata.n_obs < settings["n_obs"], "var": n_columns < settings["n_columns"]}
    found = Totals(cell_totals, gene_totals[counts.columns])
    if change := _first_change(stored, found, settings["total"], dropped):
        raise ValueError(f"In {counts.matrix.place}, {change}. {_counts_changed(settings)}")


def _load_supplied(adata: AnnData, settings: dict[str, Any], counts: Counts) -> LoadedModel:
    """Supplied matrices are not copied, so a pass must show that they are still the same."""
    places = {"mean": settings["mean"], "phi": settings.get("entry_dispersion")}
    places = {name: place for name, place in places.items() if place}
    again = "Supply it again with `scp.pp.pearson_residuals(mean=...)`, or run `scp.pp.fit_nb`."
    try:
        matrices = [
            mean_matrix(adata, read_entries(adata, p, "mean", "var")) for p in places.values()
        ]
    except KeyError:
        raise ValueError(
            f"The stored model was supplied in {' and '.join(places.values())}, and that is gone. "
            f"{again}"
        ) from None
    counts, fields = (
        replace(counts, parameter_matrices=tuple(matrices)),
        schema.load_fields(adata, settings),
    )
    genes = np.flatnonzero(fields["status"][0] != Status.not_fitted)
    if not len(genes):
        raise ValueError(f"All these genes were outside the `mask` of the stored model. {again}")
    kind = "phi" if "phi" in settings else "theta"
    inspection = inspect_parameters(counts, genes, kind)
    model = Supplied(**fields, n_observed=inspection.n_observed, kind=kind)
    schema.require_unedited(adata, settings, model)
    n_genes = settings.get("n_fitted_genes", settings["n_columns"])
    dropped = {"obs": adata.n_obs < settings["n_obs"], "var": len(genes) < n_genes}
    for name, place in places.items():
        entries = {"obs": "size_factor" if name == "mean" else "phi_total", "var": f"{name}_total"}
        stored = {
            axis: schema.read_entry(adata, settings, axis, at) for axis, at in entries.items()
        }
        total = settings.get(f"{name}_total", np.inf)
        if change := _first_change(stored, inspection.totals[name], total, dropped):
            raise ValueError(
                f"The model in {place} has changed since it was supplied: {change}. {again}"
            )
    return LoadedModel(counts.without_checks(), model, settings)


def load_fit(adata: AnnData, use: Any, n_jobs: int | None, *, reuse_model: bool) -> LoadedModel:
    settings = schema.load_settings(adata)
    if adata.n_obs < settings["n_obs"] and not reuse_model:
        raise ValueError(
            f"The model was fitted to {settings['n_obs']:,} cells, and {adata.n_obs:,} are left. "
            f"{schema.refit_advice(settings)} That is right after filtering, and for a "
            "subclustering. To keep this model, pass reuse_model=True."
        )
    use, fractional = settings["use"] if use is None else use, settings["allow_fractional"]
    counts = open_counts(adata, use, fractional, n_jobs, _counts_changed(settings))
    counts = replace(counts, verify=partial(_verify_counts, adata, settings, counts))
    if settings["method"] == "supplied":
        return _load_supplied(adata, settings, counts)
    model = schema.load_regression(adata, settings)
    if settings["size_factors"] == schema.GENE_EXPRESSION_TOTAL:
        counts = counts.ignoring(model.size_factors == 0)
    return LoadedModel(counts, model, settings)


def mean_counts(adata: AnnData, fitted: LoadedModel) -> Array:
    """Each gene's mean under the model, from its stored totals. It may have had more cells."""
    totals = schema.read_entry(adata, fitted.settings, "var", "mean_total")
    totals = schema.read_entry(adata, fitted.settings, "var", "total") if totals is None else totals
    return totals.to_numpy() / max(fitted.model.n_cells + fitted.settings["n_obs"] - adata.n_obs, 1)
