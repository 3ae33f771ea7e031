from typing import Any, Literal

import numpy as np
from anndata import AnnData

from .._analyses.residuals import means_layer
from .._anndata import arguments, writing
from .._anndata.entries import open_counts
from .._anndata.fitting import fit, read_fit_settings
from .._anndata.guards import public
from .._blocks.passes import choose_lazy


@public
def fit_nb(
    adata: AnnData,
    *,
    method: Literal["analytic", "glm", "sct_v2", "sct_v1"] = "analytic",
    use: Any = "X",
    size_factors: Any = None,
    split_by: Any = None,
    design: Any = None,
    depth_model: Literal["offset", "regression"] | None = None,
    dispersion: Literal["trend", "gene", "common"] | None = None,
    phi: Any = None,
    theta: Any = None,
    amplification: float | None = None,
    clip: float | None = None,
    variance_floor: float | None = None,
    allow_fractional: bool = False,
    means_out: Any = None,
    n_jobs: int | None = None,
) -> None:
    """Fit a negative-binomial model, Var(y) = μ + φμ², to every gene, and store it.

    Writes ``uns["nb"]`` and the ``nb_*`` entries of obs, var, obsm and varm, among them
    ``obs["nb_size_factor"]``, ``var["nb_phi"]`` and ``var["nb_status"]``. An earlier model is
    replaced.

    Parameters
    ----------
    adata
        Cells by genes.
    method
        ``"analytic"``: μ in proportion to depth, and θ = 100, as in scanpy. ``"glm"``: a
        regression on ``design``. ``"sct_v2"``, ``"sct_v1"``: SCTransform.
    use
        Where the raw counts are: ``"X"``, ``"layers.counts"`` or ``"raw"``.
    size_factors
        An obs column or an array. By default each cell's total count, without the antibodies and
        guides that ``var["feature_types"]`` marks.
    split_by
        An obs column, or a list of them. Each sample gets a model of its own, which also removes
        real differences between the samples.
    design
        For ``"glm"``: a formula over obs, an obsm path, an array or a DataFrame. ``"~ 1"`` by
        default.
    depth_model
        For ``"glm"``: log depth as an ``"offset"`` (the default), or with a coefficient of its
        own (``"regression"``).
    dispersion
        For ``"glm"``: a ``"trend"`` over abundance (the default), each ``"gene"``'s own Cox-Reid
        estimate, or one value ``"common"`` to all genes.
    phi, theta
        For ``"analytic"`` and ``"glm"``: a known dispersion, φ or θ = 1/φ, as a number or per gene.
    amplification
        For ``"analytic"`` on read counts: α in Var(y) = αμ + φμ², about the number of reads per
        molecule. 1 by default, as for UMIs. For Smart-seq2, try 50 with ``theta=10``.
    clip
        Residuals are limited to ±clip. By default √n, but none for ``"glm"`` or below 100 cells.
        ``np.inf`` turns clipping off.
    variance_floor
        The least variance in a residual's denominator. By default 0, and for ``"sct_v2"``
        (median non-zero count / 5)².
    allow_fractional
        Accept counts that are not whole numbers, such as those of salmon or SoupX.
    means_out
        A layer for the fitted means, dense float32. It is lazy if the counts are not in memory.
    n_jobs
        Threads. By default, all the cores that this process may use.

    Examples
    --------
    >>> import scpearson as scp
    >>> adata = scp.datasets.simulate(n_cells=400, n_genes=50, n_groups=2, phi=0.2, rng=0)
    >>> scp.pp.fit_nb(adata, method="glm", design="~ group", dispersion="common")
    >>> round(float(adata.var["nb_phi"].iloc[0]), 1)
    0.2
    """
    settings = read_fit_settings(
        adata,
        method,
        size_factors=size_factors,
        split=arguments.read_labels(adata, split_by, "split_by"),
        clip=clip,
        variance_floor=variance_floor,
        design=design,
        depth_model=depth_model,
        dispersion=dispersion,
        phi=phi,
        theta=theta,
        amplification=amplification,
    )
    writing.require_writable(adata)
    counts = open_counts(adata, use, allow_fractional, n_jobs)
    if means_out is not None:
        inputs = [counts.matrix.place]
        target = writing.destination(adata, means_out, "means_out", ("layers",), inputs=inputs)
        if not (lazy := choose_lazy(None, counts.in_memory)):
            advice = "Leave out `means_out`: no step needs it. `get.fitted_means` gives some genes."
            arguments.require_room_for_layer(adata.shape, np.float32, advice)

    fitted, record = fit(adata, counts, settings)
    results = record.results(adata)
    if means_out is not None:
        means = means_layer(fitted.model, counts.n_threads, lazy=lazy)
        results.append(writing.layer_result("means", target, means))
    writing.write(adata, *results)
