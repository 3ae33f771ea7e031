from typing import Any, Literal

import numpy as np
from anndata import AnnData

from .._analyses.residuals import means_layer
from .._anndata import arguments, places
from .._anndata.designs import read_design
from .._anndata.fitting import describe_fit, fit_model, open_counts, prepare_fit
from .._anndata.guards import public
from .._blocks.passes import choose_lazy
from .._models import METHODS


def _refuse_ignored(method: str, given: dict[str, Any]) -> None:
    allowed = METHODS[arguments.choice(method, "method", METHODS)].options
    for keyword, value in given.items():
        if value is not None and keyword not in allowed:
            takers = " or ".join(
                repr(name) for name, each in METHODS.items() if keyword in each.options
            )
            raise ValueError(
                f"method={method!r} does not use `{keyword}`; {takers} does. "
                f"The options of {method!r} are: {', '.join(allowed) or 'none'}."
            )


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
        An obs column or an array. By default each cell's total count.
    split_by
        An obs column. Each of its samples gets a model of its own, which also removes real
        differences between the samples.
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
    choices = {"depth_model": depth_model, "dispersion": dispersion}
    _refuse_ignored(method, {"design": design, **choices, "phi": phi, "theta": theta})
    options: dict[str, Any] = {}
    if depth_model is not None:
        options["depth_model"] = arguments.choice(
            depth_model, "depth_model", ("offset", "regression")
        )
    if dispersion is not None:
        options["dispersion"] = arguments.choice(
            dispersion, "dispersion", ("trend", "gene", "common")
        )
    if phi is not None or theta is not None:
        if dispersion is not None:
            raise ValueError("`dispersion` estimates what `phi` or `theta` gives. Pass only one.")
        options["phi"] = arguments.gene_dispersions(adata, *arguments.one_dispersion(phi, theta))
    if variance_floor is not None:
        options["floor"] = arguments.number(variance_floor, "variance_floor", 0, np.inf, "[)")
    clip = arguments.read_clip(clip)
    places.require_writable(adata)
    counts = open_counts(adata, use, allow_fractional, n_jobs)
    size, size_source = arguments.read_size_factors(adata, size_factors)
    labels = arguments.read_labels(adata, split_by, "split_by")
    pending = None if design is None else read_design(adata, design)
    if means_out is not None:
        means_place = places.destination(adata, means_out, "means_out", ("layers",))
        places.protect(means_place, "means_out", [counts.matrix.place])
        if not (lazy := choose_lazy(None, counts.in_memory)):
            advice = "Leave out `means_out`: no step needs it. `get.fitted_means` gives some genes."
            arguments.require_room_for_layer(adata.shape, np.float32, advice)

    data = prepare_fit(adata, counts, method, labels, size)
    if pending is not None:
        options["design"] = pending.build(data.size_factors > 0)
    model = fit_model(data, method, clip, **options)
    text = "~ 1" if pending is None else pending.text
    fit = describe_fit(
        data,
        model,
        method,
        size_factors=size_source,
        split_by=labels.source,
        design=text,
        floor_given="floor" in options,
        dispersion="given" if "phi" in options else dispersion or METHODS[method].dispersion,
    )
    changes = fit.changes()
    if means_out is not None:
        changes[means_place] = means_layer(model, counts.n_threads, lazy=lazy)
    places.write(adata, changes)
