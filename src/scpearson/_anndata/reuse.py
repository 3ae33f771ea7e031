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
from .._models.supplied import Supplied, inspect_parameters
from . import schema
from .arguments import gene_dispersions, numbers
from .entries import Entries, open_counts, read_entries

_ROUNDING = 1e-7  # Stored totals may have been cast to float32.
_COUNTS_CHANGED = (
    "The counts have changed since the fit. If they have only moved, say where with `use=`. "
    f"If not: {schema.REFIT}"
)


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


def _verify_counts(
    adata: AnnData, settings: dict[str, Any], counts: Counts, cell_totals: Any, gene_totals: Array
) -> None:
    """Totals may fall only by what the dropped cells or genes held."""
    n_columns = counts.matrix.shape[1]
    cells, genes = (
        schema.read_entry(adata, settings, axis, "total").astype(float) for axis in ("obs", "var")
    )
    margins = [("gene", genes, gene_totals[counts.columns], adata.n_obs < settings["n_obs"], cells)]
    if n_columns <= settings["n_columns"]:  # If not, the genes are among more in raw.
        margins.append(("cell", cells, cell_totals, n_columns < settings["n_columns"], genes))
    for noun, stored, found, others_were_dropped, others in margins:
        loss = stored.to_numpy() - found
        changed = (-loss if others_were_dropped else np.abs(loss)) > _ROUNDING * stored.to_numpy()
        dropped = settings["total"] * (1 + 2 * _ROUNDING) - others.sum()
        if changed.any() or (others_were_dropped and loss.sum() > dropped):
            at = changed.argmax() if changed.any() else loss.argmax()
            raise ValueError(
                f"In {counts.matrix.place}, {noun} {stored.index[at]!r} totals {found[at]:.12g}, "
                f"not {stored.iloc[at]:.12g}. {_COUNTS_CHANGED}"
            )


def _load_supplied(adata: AnnData, settings: dict[str, Any], counts: Counts) -> LoadedModel:
    """Supplied matrices are read where they are, so a pass checks what they hold now."""
    places = [settings[key] for key in ("mean", "entry_dispersion") if key in settings]
    again = "Supply it again with `scp.pp.pearson_residuals(mean=...)`, or run `scp.pp.fit_nb`."
    try:
        matrices = [mean_matrix(adata, read_entries(adata, p, "mean", "var")) for p in places]
    except KeyError:
        raise ValueError(
            f"The stored model was supplied in {' and '.join(places)}, and that is gone. {again}"
        ) from None
    counts = replace(counts, parameter_matrices=tuple(matrices))
    fields = schema.load_fields(adata, settings)
    genes = np.flatnonzero(fields["status"][0] != Status.not_fitted)
    if not len(genes):
        raise ValueError(f"All these genes were outside the `mask` of the stored model. {again}")
    if len(places) == 1:
        gene_dispersions(adata, "phi", "var.nb_phi", genes)
    kind = "phi" if "phi" in settings else "theta"
    found, stored = inspect_parameters(counts, genes, kind), fields["size_factors"]
    fields["size_factors"] = np.where(stored > 0, stored, found.means.cells)
    fields["status"] = found.status
    model = Supplied(
        **fields, n_observed=found.n_observed, mean_totals=found.means.genes, kind=kind
    )
    return LoadedModel(counts.without_checks(), model, settings)


def load_fit(adata: AnnData, use: Any, n_jobs: int | None, *, reuse_model: bool) -> LoadedModel:
    settings = schema.load_settings(adata)
    if adata.n_obs < settings["n_obs"] and not reuse_model:
        raise ValueError(
            f"The model was fitted to {settings['n_obs']:,} cells, and {adata.n_obs:,} are left. "
            f"{schema.REFIT} That is right after filtering, and for a subclustering. To keep this "
            "model, pass reuse_model=True."
        )
    use, fractional = settings["use"] if use is None else use, settings["allow_fractional"]
    counts = open_counts(adata, use, fractional, n_jobs, _COUNTS_CHANGED)
    counts = replace(counts, verify=partial(_verify_counts, adata, settings, counts))
    if "mean" in settings:
        return _load_supplied(adata, settings, counts)
    model = schema.load_regression(adata, settings)
    if settings["size_factors"] == schema.GENE_EXPRESSION_TOTAL:
        counts = counts.ignoring(model.size_factors == 0)
    return LoadedModel(counts, model, settings)


def mean_counts(adata: AnnData, fitted: LoadedModel) -> Array:
    """Each gene's mean under the model, which may have had more cells."""
    totals = schema.read_entry(adata, fitted.settings, "var", "total").to_numpy(float)
    n_fitted = max(fitted.model.n_cells + fitted.settings["n_obs"] - adata.n_obs, 1)
    return fitted.model.mean_counts(totals / n_fitted)
