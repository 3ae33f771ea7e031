"""One gene's values in every cell, under a count model or a linear model."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._analyses.residuals import pearson_block
from .._anndata.entries import read_genes, read_matrix
from .._anndata.places import read_record
from .._anndata.reuse import LoadedModel, load_fit
from .._blocks.parts import Block, as_dense, take
from .._blocks.passes import run, storing
from .._blocks.resources import count_threads
from .._kernels.compilation import Array
from .._models.model import Model, means_of


def find_gene(adata: AnnData, gene: str, gene_symbols: Any) -> Array:
    """Its position, as an array of one."""
    if not isinstance(gene, str):
        raise TypeError(f"This plot takes the name of one gene, not a {type(gene).__name__}.")
    genes = read_genes(adata, [gene], gene_symbols)
    if len(genes) > 1:
        advice = "Call `.var_names_make_unique()` first."
        if gene_symbols is not None:
            names = " or ".join(repr(str(name)) for name in adata.var_names[genes[:5]])
            advice = f"Leave out `gene_symbols`, and ask for {names}."
        raise ValueError(f"{len(genes)} genes are called {gene!r}. {advice}")
    return genes


def _describe_cells(model: Model, block: Block) -> Array:
    parameters = model.parameters(block)
    columns = as_dense(block.parts[0]), means_of(parameters), parameters.phi[parameters.phi_row]
    return np.hstack([*columns, pearson_block(model, np.float64, block)])


def under_count_model(adata: AnnData, gene: Array, use: Any) -> tuple[pd.DataFrame, LoadedModel]:
    """The gene in the cells that are not empty, indexed by their positions."""
    fitted = load_fit(adata, use, None, reuse_model=True)
    counts, model, _ = fitted = fitted.select(fitted.covered(gene, adata.var_names, strict=True))
    values = counts.run(storing("Reading the gene", partial(_describe_cells, model), 4))["matrix"]
    table = pd.DataFrame(values, columns=["count", "fitted", "phi", "residual"])
    return table.assign(size=model.size_factors)[model.size_factors > 0], fitted


def _column(columns: Array, block: Block) -> Array:
    return as_dense(take(block.parts[0], columns))[:, 0]


def under_linear_model(adata: AnnData, gene: Array, key: str, use: Any) -> pd.DataFrame:
    record = read_record(adata, key)
    if not record.get("residuals"):
        raise ValueError(
            f"`uns[{key!r}]` records no linear model with residuals. "
            "Run `scp.tl.residual_variance` with `residuals_out`."
        )
    columns = []
    for place in (record["use"] if use is None else use, record["residuals"]):
        matrix, positions = read_matrix(adata, place)
        job = storing(
            "Reading the gene",
            partial(_column, gene if positions is None else positions[gene]),
            1,
        )
        columns.append(run(job, [matrix], count_threads(None))["matrix"])
    return pd.DataFrame({"fitted": columns[0] - columns[1], "residual": columns[1]}).dropna()
