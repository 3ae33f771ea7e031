"""From the arguments of a fit, or from supplied means, to a model. Nothing here writes."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._blocks.counts import Counts
from .._blocks.resources import require_memory, warn
from .._kernels.compilation import Array
from .._kernels.counts import LARGEST
from .._models import METHODS, FitData, default_clip
from .._models.model import Model, Status
from .._models.regression import Regression
from .._models.supplied import Supplied, inspect_parameters
from . import arguments
from .arguments import Labels
from .designs import read_design
from .entries import Entries, column_names, expression_features, listed_names, read_entries
from .places import Place, is_place
from .schema import GENE_EXPRESSION_TOTAL, MEAN_TOTAL, LoadedModel, ModelRecord, mean_matrix
from .writing import Changes

_MOST_AMPLIFICATIONS = 200
# In 30 real data sets, under 15% of the non-zeros were 1 for reads, and over 17% for molecules.
_MOST_ONES_IN_READS = 0.15
_IF_READS = (
    "abundant genes will seem variable. For Smart-seq2, pass amplification=50 and theta=10, or a "
    "dict with an amplification for each batch. For bulk data, use `fit_nb(method='glm')`."
)


@dataclass(frozen=True)
class FitSettings:
    """The checked arguments of `fit_nb`."""

    method: str
    split: Labels
    size_factors: Array | None = None
    size_source: str = ""
    options: dict[str, Any] = field(default_factory=dict)  # those of the method that were given
    clip: float | None = None
    floor: float | None = None
    amplification: Array | None = None  # per cell


def _read_options(adata: AnnData, method: str, given: dict[str, Any]) -> dict[str, Any]:
    allowed = METHODS[arguments.choice(method, "method", METHODS)].options
    options = {name: value for name, value in given.items() if value is not None}
    for name, value in options.items():
        if name not in allowed:
            takers = " or ".join(repr(key) for key, each in METHODS.items() if name in each.options)
            raise ValueError(
                f"method={method!r} does not use `{name}`; {takers} does. "
                f"The options of {method!r} are: {', '.join(allowed) or 'none'}."
            )
        if allowed[name]:
            arguments.choice(value, name, allowed[name])
    if {"phi", "theta"} & set(options):
        if "dispersion" in options:
            raise ValueError("`dispersion` estimates what `phi` or `theta` gives. Pass only one.")
        kind, value = arguments.one_dispersion(options.get("phi"), options.pop("theta", None))
        options["phi"] = arguments.gene_dispersions(adata, kind, value)
    if "design" in options:
        options["design"] = read_design(adata, options["design"])
    if "fit_on" in options:
        options["fit_on"] = arguments.read_cells(adata, options["fit_on"], "fit_on")
    return options


def read_fit_settings(
    adata: AnnData, method: str, split: Labels, batch: Labels, size_factors: Any, **given: Any
) -> FitSettings:
    """`batch` has the labels of a dict of amplifications."""
    clip, floor = arguments.read_clip(given.pop("clip", None)), given.pop("floor", None)
    floor = None if floor is None else arguments.number(floor, "variance_floor", 0, np.inf, "[)")
    sizes, options = (
        arguments.read_size_factors(adata, size_factors),
        _read_options(adata, method, given),
    )
    if (amplification := options.pop("amplification", None)) is not None:
        amplification = arguments.read_amplification(adata, amplification, batch)
    return FitSettings(method, split, *sizes, options, clip, floor, amplification)


def depth_features(adata: AnnData, counts: Counts) -> Array:
    """Marks the columns of the count matrix that count towards depth."""
    is_gene = np.ones(counts.matrix.shape[1], bool)
    if counts.matrix.place == "raw":
        is_gene &= expression_features(adata.raw)
    is_gene[counts.columns] &= expression_features(adata)
    return is_gene


def prepare_fit(adata: AnnData, counts: Counts, settings: FitSettings) -> FitData:
    """Read and check the counts once."""
    method, split = METHODS[settings.method], settings.split
    require_memory(
        len(split.names) * adata.n_vars * method.bytes_per_gene,
        f"Fitting {len(split.names):,} separate models",
        f"Check that {split.source} labels samples, not cells.",
    )
    summary = method.summarise(counts, split.codes)
    if not summary.gene_totals.any():
        raise ValueError(
            f"All the counts in {counts.matrix.place} are zero, so there is nothing to fit."
        )
    return FitData(
        counts=counts.without_checks(),
        summary=summary,
        size_factors=arguments.resolve_size_factors(
            adata, settings.size_factors, summary.cell_totals
        ),
        split=split.codes,
        split_names=split.names,
        gene_names=adata.var_names,
        is_gene=expression_features(adata)[counts.genes],
    )


def fit_model(data: FitData, settings: FitSettings) -> Regression:
    method = METHODS[settings.method]
    model = method.fit(data, **settings.options)
    if n_failed := np.count_nonzero((model.status == Status.not_converged).any(axis=0)):
        warn(
            f"The fit of {n_failed:,} gene(s) did not converge. They keep their last estimates, "
            "and have 'not_converged' in `var['nb_status']`."
        )
    if (given := settings.amplification) is not None and settings.split.names:
        model = replace(
            model, amplification=arguments.amplification_by_batch(given, settings.split)
        )
    elif given is not None:  # Cells of each amplification become a split, and all share the rates.
        distinct, split = np.unique(given, return_inverse=True)
        if len(distinct) > _MOST_AMPLIFICATIONS:
            raise ValueError("`amplification` has too many values. Give one for each protocol.")
        if len(distinct) > 1:
            model = model.with_factors(
                np.ones((len(distinct), model.n_genes)), split.astype(np.int32)
            )
        model = replace(model, amplification=distinct)
    if settings.floor is not None:
        model = replace(model, floor=np.full(model.n_splits, settings.floor))
    return model.clipped_at(
        settings.clip or (default_clip(model.n_cells) if method.clips else None)
    )


def describe_fit(
    adata: AnnData, data: FitData, model: Regression, settings: FitSettings, **notes: Any
) -> ModelRecord:
    counts, summary, options = data.counts, data.summary, settings.options
    # Projection needs the genes behind depth even after they have been dropped.
    is_depth = depth_features(adata, counts)
    dispersion = options.get("dispersion", METHODS[settings.method].dispersion)
    record = {
        "method": settings.method,
        "use": counts.matrix.place,
        "allow_fractional": counts.reader.allow_fractional,
        "size_factors": settings.size_source,
        "split_by": settings.split.source,
        "splits": data.split_names,
        "design": "~ 1",
        "depth_model": "offset" if model.slope is None else "regression",
        "dispersion": "given" if "phi" in options else dispersion,
        "floor_given": settings.floor is not None,
        "n_columns": counts.matrix.shape[1],
        "depth_genes": column_names(adata, counts)[is_depth].to_numpy(str),
        "depth_totals": summary.column_totals[is_depth],
    }
    if "fit_on" in options:
        record["n_obs_fitted_on"] = int(options["fit_on"].sum())
    if model.factors is not None:
        record |= {
            "split_by": "amplification",
            "splits": list(map("{:g}".format, model.amplification)),
        }
    entries = {
        Place("obs", "nb_total"): summary.cell_totals,
        Place("var", "nb_total"): summary.gene_totals.sum(axis=0),
        Place("var", "nb_column"): np.where(is_depth, np.cumsum(is_depth) - 1, -1)[counts.columns],
    }
    return ModelRecord(model, record | notes, entries)


def warn_of_reads(
    non_zeros_and_ones: Array, totals: Array, n_antibodies: float, batch: Labels, advice: str
) -> None:
    """Amplified molecules leave many zeros, but few ones. Deep UMI counts have few of both."""
    by_cell = non_zeros_and_ones[:, 0] > 0, *non_zeros_and_ones.T
    n_cells, non_zeros, ones = (np.bincount(batch.codes, each) for each in by_cell)
    share = ones / np.maximum(non_zeros - n_cells * n_antibodies, 1)
    zeros = n_cells * np.count_nonzero(totals) - non_zeros
    found = np.flatnonzero((share < _MOST_ONES_IN_READS) & (zeros > 2 * ones + 1000))
    if len(found):
        where = f" in {', '.join(repr(batch.names[at]) for at in found[:5])}" if batch.names else ""
        warn(
            f"These look like read counts, not UMIs: only {share[found].max():.0%} of the non-zeros"
            f"{where} are 1. Reads vary far more than the default model allows, so {advice} If "
            "they are UMIs, pass amplification=1."
        )


def fit(
    adata: AnnData, counts: Counts, settings: FitSettings, batch: Labels
) -> tuple[LoadedModel, ModelRecord]:
    """The first step of every analysis. Each `batch` may have been counted in its own way."""
    counts = counts if METHODS[settings.method].is_one_pass else counts.cached()
    if settings.size_factors is None and not (is_depth := depth_features(adata, counts)).all():
        counts = counts.cached()
        depths = counts.depths(np.flatnonzero(is_depth))[0]
        settings = replace(settings, size_factors=depths, size_source=GENE_EXPRESSION_TOTAL)
        counts = counts.ignoring(depths == 0)
    data, notes = prepare_fit(adata, counts, settings), {}
    if (pending := settings.options.get("design")) is not None:
        notes["design"], design = pending.text, pending.build(data.size_factors > 0)
        settings = replace(settings, options=settings.options | {"design": design})
    assumes_umis = (
        "amplification" in METHODS[settings.method].options and settings.amplification is None
    )
    if assumes_umis and "phi" not in settings.options and not counts.reader.allow_fractional:
        totals = data.summary
        antibodies = totals.gene_totals[:, ~data.is_gene].sum(axis=0) / adata.n_obs
        seen = totals.non_zeros_and_ones, totals.column_totals, np.minimum(antibodies, 1).sum()
        warn_of_reads(*seen, batch, _IF_READS)
    model = fit_model(data, settings)
    record = describe_fit(adata, data, model, settings, **notes)
    return LoadedModel(data.counts, model, record.record), record


def fit_by_batch(
    adata: AnnData, fitted: LoadedModel, batch: Labels, left_out: Array
) -> LoadedModel:
    """A temporary model like the stored one, in each batch that is not marked as `left_out`."""
    counts, model, stored = fitted
    if (method := METHODS.get(stored["method"])) is None:
        raise ValueError(
            "`batch` needs a fit in each batch, which supplied means cannot give. "
            "Run `scp.pp.fit_nb`."
        )
    if (
        np.array_equal(model.split, batch.codes)
        and adata.n_obs == stored["n_obs"]
        and model.factors is None
    ):
        return fitted
    is_given = stored["dispersion"] == "given"
    options = {
        "design": model.design,
        "depth_model": stored["depth_model"],
        **({"phi": model.phi[0]} if is_given else {"dispersion": stored["dispersion"]}),
    }
    settings = FitSettings(
        stored["method"],
        batch,
        options={k: v for k, v in options.items() if k in method.options},
        clip=model.clip.max(),
        floor=model.floor[0] if stored["floor_given"] else None,
        amplification=model.amplification[model.split],
    )
    size_factors = np.where(left_out[batch.codes], 0, model.size_factors)
    if left_out.any() and counts.verify is not None:
        counts.run()  # The totals are those of all cells.
        counts = counts.without_checks()
    data = prepare_fit(
        adata, counts.ignoring(size_factors == 0) if left_out.any() else counts, settings
    )
    model = fit_model(replace(data, size_factors=size_factors), settings)
    return LoadedModel(counts.without_checks(), model, stored)


def fit_own_rates(adata: AnnData, counts: Counts, model: Model) -> tuple[Counts, Regression]:
    """The analytic model with the size factors and splits of `model`."""
    split = Labels(model.split, [], "")
    settings = FitSettings("analytic", split, model.size_factors)
    return counts, fit_model(prepare_fit(adata, counts, settings), settings)


def _source(given: Any, found: Entries | pd.Series) -> str:
    if np.isscalar(given) and not is_place(given):
        return str(given)
    return arguments.describe(given, found.place if isinstance(found, Entries) else found.name)


def _home(found: Entries | pd.Series, name: str, inputs: Changes) -> str:
    """Where the model will find these values. Only layers, X and var follow dropped genes."""
    if isinstance(found, pd.Series):
        if found.name != f"var.{name}":
            inputs[Place("var", name)] = arguments.numbers(found)
        return f"var.{name}"
    if found.place is not None and found.place.container != "obsm":
        return str(found.place)
    inputs[Place("layers", name)] = found.value
    return f"layers.{name}"


def refuse_unclear_order(adata: AnnData, mask: Any, **values: Any) -> None:
    """An array for the genes of a list might be in the order of either the list or var."""
    names = listed_names(mask)
    if names is None or names.equals(adata.var_names[adata.var_names.isin(names)]):
        return
    for argument, value in values.items():
        if not isinstance(value, pd.Series | pd.DataFrame) and np.shape(value)[-1:] == names.shape:
            raise ValueError(
                f"`mask` lists genes in another order than `adata.var_names`, so the order of "
                f"`{argument}` is unclear. Pass it as a DataFrame or Series with gene names."
            )


def _warn_of_scale(counts: Array, means: Array, n_cells: int) -> None:
    """From each gene's totals. Normalising and logs both show in the genes of highest mean, and
    in the sum of all. Chosen by their means, few of those genes have changed for a real reason."""
    top = np.argsort(means)[-10:]
    if n_cells * len(top) < 30 or not means[top].all():
        return
    ratio, overall = np.median(counts[top] / means[top]), counts.sum() / means.sum()
    if (ratio > 3 and overall > 1.2) or (ratio < 1 / 3 and overall < 1 / 1.2):
        warn(
            f"The supplied means are not on the scale of the counts: the most abundant genes have "
            f"{ratio:.3g} times the counts that they predict. Unless that is real, these are "
            "normalised values or logs. Supply each cell's expected counts."
        )


def supply(
    adata: AnnData,
    counts: Counts,
    genes: Array,
    *,
    mean: Any,
    phi: Any,
    theta: Any,
    amplification: Any,
    design: Any,
    rank: Any,
    clip: float | None,
) -> tuple[LoadedModel, ModelRecord]:
    """The settings of the loaded model say where the caller had the parameters."""
    kind, dispersion = arguments.one_dispersion(phi, theta)
    if (design is None) == (rank is None):
        raise ValueError(
            "Means do not reveal how many parameters were fitted. Give exactly one of `design` "
            "(that of the fit) and `rank` (their number per gene; 0 if the means are known)."
        )
    pending = None if design is None else read_design(adata, design)
    rank = None if rank is None else arguments.whole_number(rank, "rank", 0)
    amplification = arguments.number(
        1 if amplification is None else amplification, "amplification", 1, LARGEST
    )
    means = read_entries(adata, mean, "mean", "var", genes)
    values = read_entries(adata, dispersion, kind, "var", genes)
    sources = {"mean": _source(mean, means), kind: _source(dispersion, values)}

    inputs: Changes = {}
    settings: dict[str, Any] = sources | {"mean": _home(means, "nb_mean", inputs)}
    matrices = [mean_matrix(adata, means)]
    if isinstance(values, Entries):
        matrices.append(values.matrix)
        settings[kind] = settings["entry_dispersion"] = _home(values, "nb_dispersion", inputs)
        gene_phi = np.full(adata.n_vars, np.nan)
    else:
        gene_phi = arguments.gene_dispersions(adata, kind, dispersion, genes)
    counts = replace(counts, parameter_matrices=tuple(matrices))
    found = inspect_parameters(counts, genes, kind)
    _warn_of_scale(found.count_totals[1][genes], found.mean_totals[genes], adata.n_obs)
    model = Supplied(
        size_factors=found.size_factors,
        split=np.zeros(adata.n_obs, np.int32),
        phi=gene_phi[None],
        status=found.status,
        floor=np.zeros(1),
        clip=np.full(1, clip or np.inf),
        amplification=np.full(1, amplification),
        design=None if pending is None else pending.build(found.size_factors > 0),
        rank=rank,
        n_observed=found.n_observed,
        mean_totals=found.mean_totals,
        kind=kind,
    )
    inputs[Place("obs", "nb_total")], inputs[Place("var", "nb_total")] = found.count_totals
    settings |= {
        "method": "supplied",
        "use": counts.matrix.place,
        "allow_fractional": counts.reader.allow_fractional,
        "size_factors": MEAN_TOTAL,
        "design": "" if pending is None else pending.text,
        "n_columns": counts.matrix.shape[1],
    }
    record = ModelRecord(model, settings, inputs)
    return LoadedModel(counts, model, record.record | sources), record
