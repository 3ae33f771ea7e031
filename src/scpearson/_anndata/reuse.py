"""A stored model together with the counts that it belongs to."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._blocks.counts import Counts
from .._blocks.matrices import Matrix, open_matrix
from .._blocks.resources import count_threads
from .._kernels.compilation import Array
from .._models.model import Model, Status
from .arguments import Entries, numbers, read_entries, read_matrix
from .places import Place, read
from .schema import REFIT, load_model, load_settings

_CHANGED = (
    f"The counts have changed since the fit. {REFIT} If they have only moved, say where with "
    "`use=`."
)


class LoadedModel(NamedTuple):
    counts: Counts
    model: Model
    settings: dict[str, Any]

    def select(self, genes: Array) -> "LoadedModel":
        return LoadedModel(self.counts.select(genes), self.model.select(genes), self.settings)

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


def _verify(
    adata: AnnData,
    settings: dict[str, Any],
    matrix: Matrix,
    columns: Array | None,
    cell_totals: Array,
    gene_totals: Array,
) -> None:
    """A total must be as it was, or no larger if some of what it summed has been dropped."""
    gene_totals = gene_totals if columns is None else gene_totals[columns]
    checks = [("var", "gene", gene_totals, adata.n_obs == settings["n_obs"])]
    if matrix.shape[1] <= settings["n_columns"]:
        checks.append(("obs", "cell", cell_totals, matrix.shape[1] == settings["n_columns"]))
    for axis, noun, totals, whole in checks:
        stored = read(adata, Place(axis, "nb_total"))
        excess = totals - stored.to_numpy()
        changed = (np.abs(excess) if whole else excess) > 1e-11 * stored.to_numpy()
        if changed.any():
            at = changed.argmax()
            raise ValueError(
                f"In {matrix.place}, {noun} {stored.index[at]!r} totals {totals[at]:.12g}, not "
                f"{stored.iloc[at]:.12g}. {_CHANGED}"
            )


def load_fit(adata: AnnData, use: Any, n_jobs: int | None, *, reuse_model: bool) -> LoadedModel:
    settings = load_settings(adata)
    if adata.n_obs < settings["n_obs"] and not reuse_model:
        raise ValueError(
            f"The model was fitted to {settings['n_obs']:,} cells, and {adata.n_obs:,} are left. "
            f"{REFIT} That is right for a subclustering. To keep this model, pass reuse_model=True."
        )
    model = load_model(adata, settings)
    matrix, columns = read_matrix(adata, settings["use"] if use is None else use)
    places = [settings[key] for key in ("mean", "entry_dispersion") if key in settings]
    try:
        parameter_matrices = tuple(
            mean_matrix(adata, read_entries(adata, each, "mean", "var")) for each in places
        )
    except KeyError:
        raise ValueError(
            f"The stored model was supplied in {' and '.join(places)}, and that is gone. Supply it "
            "again, or fit one with `scp.pp.fit_nb`."
        ) from None
    counts = Counts.of(
        matrix,
        count_threads(n_jobs),
        allow_fractional=bool(settings["allow_fractional"]),
        columns=columns,
        parameter_matrices=parameter_matrices,
        verify=partial(_verify, adata, settings, matrix, columns),
        advice=_CHANGED,
    )
    return LoadedModel(counts, model, settings)
