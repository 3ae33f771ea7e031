"""The second step: from a model to selected genes. Nothing here writes."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analyses.ranking import Ranking, null_deviance, rank_genes, too_small_to_rank
from .._kernels.compilation import Array
from .._models.model import Status
from .entries import among_genes
from .fitting import fit_by_batch
from .flavors import Steps
from .places import Place, annotations, keys, read_record
from .schema import GENE_EXPRESSION_TOTAL, LoadedModel, collapsed
from .writing import Changes, Result, columns

# Columns of scanpy's selections, which would pass for part of this one.
_STALE = "highly_variable_nbatches", "highly_variable_intersection"


class Selection(NamedTuple):
    table: pd.DataFrame
    record: dict[str, Any]

    @property
    def genes(self) -> Array:
        return np.flatnonzero(self.table["highly_variable"])

    def result(self, key: str = "hvg") -> Result:
        table = self.table
        stale: Changes = {Place("var", name): None for name in _STALE if key == "hvg"}
        if key != "hvg":
            table = table.add_prefix(f"{key}_")
            table.columns = [name.replace(f"{key}_highly_variable", key) for name in table]
        return Result("selection", key, self.record, stale | columns(table))


def _deviance(fitted: LoadedModel, steps: Steps) -> Array:
    counts, model, settings = fitted
    if not model.has_one_rate_per_gene:
        raise ValueError(
            "The deviance is taken from one rate per gene, as in scry, so it cannot follow a "
            "design or supplied means. Run `scp.pp.fit_nb` without those, and pass groups as "
            "`batch`."
        )
    group = model.split.astype(np.int64)
    if steps.batch is not None:
        group = pd.factorize(group * len(steps.batch.names) + steps.batch.codes)[0]
    # Only a total bounds its counts, and an antibody's may exceed that of the genes.
    binomial = settings["size_factors"] in ("", GENE_EXPRESSION_TOTAL)
    return null_deviance(counts, model.size_factors, group, binomial=binomial)


def select(
    adata: AnnData,
    fitted: LoadedModel,
    steps: Steps,
    *,
    statistic: str = "variance",
    least_variance: float = 0.0,
) -> Selection:
    if fitted.settings["dispersion"] == "gene" and statistic == "variance":
        raise ValueError(
            "Each gene has a dispersion of its own in this model, and that absorbs the variation "
            "to select for. Fit again with `scp.pp.fit_nb(dispersion='trend')` or another method."
        )
    if (fitted.model.status == Status.not_fitted).any():
        raise ValueError(
            "The stored model covers only the genes of a `mask`. Drop the other genes first."
        )
    if not (n_cells := fitted.model.n_cells):
        raise ValueError("All these cells are empty, so genes cannot be ranked.")
    deviance, rules = None, steps.rules
    if statistic == "deviance":
        deviance = _deviance(fitted, steps)
        fitted = fitted._replace(counts=fitted.counts.without_checks())
    if (batch := steps.batch) is not None:
        sizes = np.bincount(batch.codes[fitted.model.size_factors > 0], minlength=len(batch.names))
        fitted = fit_by_batch(adata, fitted, batch, too_small_to_rank(sizes) & (sizes > 0))
    counts, model, settings = fitted
    model = model.clipped_at(steps.clip or rules.ranking_clip(np.maximum(model.cells_per_split, 1)))
    n_top = steps.n_top_genes or rules.n_top_genes
    genes = np.arange(adata.n_vars)
    allowed = np.isin(genes, among_genes(adata, genes if steps.mask is None else steps.mask))
    least_total = round(rules.least_molecules / model.molecules_per_count, 6)
    table = rank_genes(
        counts,
        model,
        Ranking(adata.var_names.to_numpy(str), allowed, n_top, least_variance, least_total),
        n_cells=n_cells,
        by_split=batch is not None,
        tighter=np.inf if steps.clip else rules.tighter_clip(model.n_cells),
        deviance=deviance,
    )
    record = {
        "flavor": "pearson_residuals",
        "statistic": statistic,
        "computed_on": counts.matrix.place,
        "batch": "" if batch is None else batch.source,
        "clip": collapsed(model.clip),
        "n_obs": adata.n_obs,
        "fit_id": settings["fit_id"],
    }
    return Selection(table.set_axis(adata.var_names), record)


def _is_of_other_cells(adata: AnnData, fitted: LoadedModel) -> bool:
    record, var = read_record(adata, "hvg"), annotations(adata, "var")
    if record.get("fit_id") == fitted.settings["fit_id"] or (record and "fit_id" not in record):
        return False
    if not {"residual_variances", "highly_variable_rank", "means"} <= set(var):
        return False
    if var["highly_variable_rank"][var["highly_variable"].eq(True)].isna().any():
        return False  # The user has replaced it.
    if "n_obs" in record:
        return record["n_obs"] != adata.n_obs
    # After a `concat`, and in format 1, only the genes' shares of the counts show the cells.
    return not np.allclose(*(var[name] / var[name].sum() for name in ("means", "nb_total")))


def default_mask(adata: AnnData, fitted: LoadedModel) -> Any:
    """The genes of a PCA whose `mask` was not given."""
    if "highly_variable" not in keys(adata, "var"):
        return None
    if _is_of_other_cells(adata, fitted):
        raise ValueError(
            "`var['highly_variable']` was selected on other cells than these, as before taking a "
            "subset. Run `scp.pp.highly_variable_genes` again. To keep those genes, pass "
            "mask='highly_variable'."
        )
    return "highly_variable"
