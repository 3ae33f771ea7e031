"""From the arguments of a fit to a fitted model. Nothing here writes."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from .._blocks.counts import Counts
from .._blocks.resources import count_threads, require_memory, serial_blas
from .._kernels.compilation import Array
from .._models import METHODS, FitData, default_clip
from .._models.model import Regression, Status
from .arguments import Labels, read_matrix, resolve_size_factors
from .schema import ModelRecord


def open_counts(adata: AnnData, use: Any, allow_fractional: bool, n_jobs: int | None) -> Counts:
    matrix, columns = read_matrix(adata, use)
    return Counts.of(
        matrix, count_threads(n_jobs), allow_fractional=allow_fractional, columns=columns
    )


def prepare_fit(
    adata: AnnData, counts: Counts, method: str, labels: Labels, size: Array | None
) -> FitData:
    """Read the counts once. `size` is None for cell totals."""
    require_memory(
        len(labels.names) * adata.n_vars * METHODS[method].bytes_per_gene,
        f"Fitting {len(labels.names):,} separate models",
        f"Check that {labels.source} labels samples, not cells.",
    )
    survey = METHODS[method].summarise(counts, labels.codes)
    if not survey.gene_totals.any():
        raise ValueError(
            f"All the counts in {counts.matrix.place} are zero, so there is nothing to fit."
        )
    return FitData(
        counts=counts,
        summary=survey,
        size_factors=resolve_size_factors(adata, size, survey.cell_totals),
        split=labels.codes,
        split_names=labels.names,
        gene_names=adata.var_names,
    )


@serial_blas()
def fit_model(
    data: FitData, method: str, clip: float | Array | None, floor: Any = None, **options: Any
) -> Regression:
    model = METHODS[method].fit(
        data, **{k: v for k, v in options.items() if v is not None and k in METHODS[method].options}
    )
    if floor is not None:
        model = replace(model, floor=np.full(model.n_splits, floor))
    if n_failed := np.count_nonzero((model.status == Status.not_converged).any(axis=0)):
        warnings.warn(
            f"The fit of {n_failed:,} gene(s) did not converge. They keep their last estimates, "
            "and have 'not_converged' in `var['nb_status']`.",
            stacklevel=5,
        )
    if clip is None and METHODS[method].clips:
        clip = default_clip(model.cells_per_split.sum())
    return model.clipped_at(clip)


def describe_fit(data: FitData, model: Regression, method: str, **settings: Any) -> ModelRecord:
    counts, survey = data.counts, data.summary
    settings = {
        "method": method,
        "use": counts.matrix.place,
        "allow_fractional": counts.allows_fractional,
        "splits": data.split_names,
        "depth_model": "offset" if model.slope is None else "regression",
        "dispersion": METHODS[method].dispersion,
        "floor_given": False,
        **settings,
    }
    return ModelRecord(
        model, settings, survey.cell_totals, survey.gene_totals.sum(axis=0), counts.matrix.shape[1]
    )
