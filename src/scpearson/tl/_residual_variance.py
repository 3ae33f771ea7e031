from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._analyses import linear
from .._analyses.linear import BAD_WEIGHT, Response
from .._analyses.residuals import Layout
from .._anndata import arguments, writing
from .._anndata.designs import read_design
from .._anndata.entries import Entries, among_genes, read_entries, read_mask, read_matrix
from .._anndata.guards import public
from .._anndata.places import Place
from .._blocks.passes import choose_lazy
from .._blocks.resources import count_threads, warn
from .._kernels.compilation import Array
from .._models.design import LeastSquares, variance_of
from .._version import __version__


def _read_response(adata: AnnData, use: Any, weights: Any, genes: Array) -> tuple[Response, str]:
    values, columns = read_matrix(adata, use)
    response = Response(
        values, genes if columns is None else columns[genes], np.ones(adata.n_obs), None, genes
    )
    if weights is None:
        return response, ""
    given = read_entries(adata, weights, "weights", "obs")
    if isinstance(given, Entries):
        source = arguments.describe(weights, given.place)
        return response._replace(entry_weights=given.matrix), source
    numbers = arguments.numbers(given)
    arguments.require_all(
        ~((numbers < 0) | np.isinf(numbers)), adata.obs_names, given.name, "cell", BAD_WEIGHT
    )
    if not (numbers > 0).any():
        raise ValueError(f"{given.name} gives no cell any weight.")
    source = arguments.describe(weights, given.name)
    return response._replace(cell_weights=np.nan_to_num(numbers)), source


@public
def residual_variance(
    adata: AnnData,
    *,
    use: Any = "X",
    design: Any = "~ 1",
    weights: Any = None,
    mask: Any = None,
    moderate: bool = False,
    confidence: float | None = None,
    residuals_out: Any = None,
    dtype: Any = "float32",
    lazy: bool | None = None,
    out: Any = False,
    n_jobs: int | None = None,
) -> pd.DataFrame | None:
    """Fit one design to every gene by least squares, and report s² = RSS / (n − rank).

    These are limma's ``sigma²`` and ``df.residual``. NaN is a missing value, and each gene has its
    own n and rank. Writes ``lm_variance``, ``lm_df``, ``lm_rank`` and ``lm_rss`` to var, and
    ``uns["lm"]`` with the design's ``columns``, its ``rank``, the ``aliased`` columns, and
    ``orthogonality``: the largest ``|xᵀWe| / (‖x‖ ‖y‖)`` over columns and genes.
    ``varm["lm_coefficients"]`` is genes × columns, with NaN where a column is aliased for a gene,
    and ``obsm["lm_design"]`` is the design matrix.

    Parameters
    ----------
    adata
        Samples or cells by genes.
    use
        The values to fit: ``"X"``, a layer or ``"raw"``.
    design
        A formula over obs, an obsm path, an array or a DataFrame. Only a formula gets an
        intercept added. Redundant columns are allowed, and cost no df.
    weights
        An obs column, a layer, or an array per sample or per entry. 0 and NaN mean missing.
    mask
        Gene names, or a boolean var column or array. Genes outside it get NaN.
    moderate
        Add ``lm_moderated_variance``, limma's empirical-Bayes estimate, with ``prior_df`` and
        ``prior_variance`` in ``uns["lm"]``. ``lm_df`` does not change.
    confidence
        A level such as 0.95. Adds ``lm_variance_low`` and ``lm_variance_high``: the χ² interval,
        which holds only if the errors are independent and normal.
    residuals_out
        A layer for the residuals y − ŷ, unweighted, with NaN where a value is missing.
    dtype
        Of that layer: ``"float32"`` or ``"float64"``.
    lazy
        Make that layer a Dask array. By default, if the input is not in memory.
    out
        ``"var.k"`` writes ``k_variance`` and so on, and ``uns["k"]``. ``True`` returns the table,
        with that record as its ``attrs``, and writes nothing.
    n_jobs
        Threads. By default, all the cores that this process may use.

    Examples
    --------
    >>> import anndata, numpy as np, scpearson as scp
    >>> adata = anndata.AnnData(np.array([[1.0], [2], [3], [5], [7], [np.nan]]))
    >>> adata.obs["group"] = list("aaabbb")
    >>> scp.tl.residual_variance(adata, design="~ group", out=True).round(3)
       lm_variance  lm_df  lm_rank  lm_rss
    0        1.333      3        2     4.0
    """
    genes, n_threads = read_mask(adata, mask), count_threads(n_jobs)
    response, weights_source = _read_response(adata, use, weights, genes)
    matrices = [matrix for matrix, _ in response.sources]
    layout = Layout(genes, adata.n_vars, arguments.float_dtype(dtype))
    if confidence is not None:
        confidence = arguments.number(confidence, "confidence", 0, 1, "()")
    key = "lm"
    if out is not True:
        key = writing.destination(adata, out or key, "out", ("var",), own=[key]).key
    layer = None
    if residuals_out is not None:
        if out is True:
            raise ValueError("out=True writes nothing, so it cannot go with `residuals_out`.")
        inputs = [matrix.place for matrix in matrices]
        layer = writing.destination(
            adata, residuals_out, "residuals_out", ("layers",), inputs=inputs
        )
        lazy = choose_lazy(lazy, all(matrix.in_memory for matrix in matrices))
        if not lazy:
            arguments.require_room_for_layer(
                adata.shape, layout.dtype, "Pass lazy=True, or leave out `residuals_out`."
            )
    pending = read_design(adata, design)
    built = pending.build(response.cell_weights > 0)

    shared = LeastSquares(built, response.cell_weights)
    fit = linear.fit_linear(response, built, shared, n_threads)
    df_resid = fit.n_observed - fit.rank
    rss = np.where(df_resid > 0, fit.rss, 0.0)
    variance = variance_of(rss, df_resid)
    statistics = {"variance": variance, "df": df_resid, "rank": fit.rank, "rss": rss}
    record = {
        "use": response.values.place,
        "design": pending.text,
        "weights": weights_source,
        "columns": list(built.columns),
        "rank": shared.rank,
        "aliased": [
            name for name, kept in zip(built.columns, shared.kept, strict=True) if not kept
        ],
        "orthogonality": float(fit.orthogonality.max()),
        "n_obs": int(np.count_nonzero(response.cell_weights)),
        "residuals": str(layer or ""),
        "version": __version__,
    }
    if confidence is not None:
        statistics["variance_low"], statistics["variance_high"] = linear.confidence_interval(
            variance, df_resid, confidence
        )
        record["confidence"] = confidence
    if moderate:
        is_gene = np.isin(genes, among_genes(adata, genes))
        statistics["moderated_variance"], record["prior_df"], record["prior_variance"] = (
            linear.moderate_variances(variance, df_resid, is_gene)
        )
    if not fit.n_observed.any():
        raise ValueError(f"Every value in {response.values.place} is missing, or has no weight.")
    if not df_resid.any():
        warn(
            f"The design is saturated: with rank {shared.rank} it leaves no gene any degrees of "
            "freedom, so every variance is NaN.",
        )
    table = layout.table(statistics, adata.var_names).add_prefix(f"{key}_")
    if out is True:
        table.attrs = record
        return table
    coefficients = built.centred.uncentred(fit.coefficients)
    entries = writing.columns(table) | {
        Place("varm", f"{key}_coefficients"): layout._replace(dtype=float).spread(coefficients.T).T,
        Place("obsm", f"{key}_design"): sparse.csr_matrix(built.matrix),
    }
    results = [writing.Result("linear", key, record, entries)]
    if layer is not None:
        values = linear.linear_residuals(response, built, fit, layout, n_threads, lazy=bool(lazy))
        results.append(writing.layer_result("linear residuals", layer, values))
    writing.write(adata, *results)
    return None
