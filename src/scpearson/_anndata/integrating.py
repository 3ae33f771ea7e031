"""From a model of all cells to one with a rate for each batch. Nothing here writes."""

import numpy as np
import pandas as pd
from anndata import AnnData

from .._blocks.resources import limited_openmp, require_memory, warn
from .._kernels.compilation import Array
from .._models.model import Model
from .arguments import Labels, amplification_by_batch
from .flavors import FLAVORS
from .places import Place
from .schema import LoadedModel, ModelRecord
from .writing import Result


def require_room_for_batches(n_batches: int, n_genes: int) -> None:
    size = 400 * n_batches * n_genes
    require_memory(size, f"Integrating {n_batches:,} batches", "Merge some, or drop genes.")


def batch_table(model: Model, matched: Array, names: list[str], key: str) -> pd.DataFrame:
    """For the record in `uns[key]`. Warns of the batches that were poorly matched."""
    from .._analyses.integration import WELL_MATCHED

    if len(poor := [names[at] for at in np.flatnonzero(matched < WELL_MATCHED)]):
        warn(
            f"These batches were poorly matched: {', '.join(map(repr, poor))}. They share few "
            "cell states with the rest, so their effects cannot be told from their cell types, "
            f"and they were corrected little. See `uns[{key!r}]`."
        )
    return pd.DataFrame({"n_cells": model.cells_per_split, "matched": matched}, names)


def integrated(
    adata: AnnData, fitted: LoadedModel, record: ModelRecord, genes: Array, batch: Labels
) -> tuple[LoadedModel, ModelRecord, Result]:
    """Cells are matched on `genes`. The last result says how well."""
    from .._analyses.integration import WELL_MATCHED, estimate_factors  # scikit-learn loads slowly.
    from .._analyses.matching import sample_cells

    if (model := fitted.model.with_shared_rates()) is None or model.slope is not None:
        raise ValueError(
            "Integration starts from one rate for each gene, in proportion to depth: not from "
            "`split_by`, a design, supplied means or flavor='seurat' with `batch`. Run "
            "`scp.pp.recipe(adata, batch=..., integrate=True)`."
        )
    require_room_for_batches(len(batch.names), adata.n_vars)
    amplification_by_batch(model.amplification[model.split], batch)  # Each must have only one.
    model = model.with_factors(np.ones((len(batch.names), adata.n_vars)), batch.codes)
    clipped = model.clipped_at(FLAVORS["recommended"].pca_clip(model.n_cells))
    totals = np.asarray(record.entries[Place("var", "nb_total")], float)
    with limited_openmp(fitted.counts.n_threads):
        sample = sample_cells(model, adata.obs_names)
        found, matched = estimate_factors(fitted.counts, clipped, totals, genes, sample)
    notes = {"split_by": batch.source, "splits": batch.names, "shifted": matched >= WELL_MATCHED}
    record = ModelRecord(found.clipped_at(model.clip), record.settings | notes, record.entries)
    table = batch_table(model, matched, batch.names, "integration")
    summary = {"batch": batch.source, "batches": table, "n_matched_cells": len(sample)}
    return (
        LoadedModel(fitted.counts.without_checks(), record.model, record.record),
        record,
        Result("integration", "integration", summary | {"fit_id": record.id}),
    )
