"""The stored model: where each array goes, and how it comes back with the counts it belongs to."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._blocks.counts import Counts
from .._blocks.matrices import Matrix, open_matrix
from .._kernels.compilation import Array
from .._models.design import Design
from .._models.model import Model, Status
from .._models.regression import Regression
from .._models.supplied import Supplied, inspect_parameters
from .._version import __version__
from .arguments import gene_dispersions, numbers
from .entries import Entries, open_counts, read_entries
from .migration import settings_of_format_1
from .places import Place, exists, in_memory, read, read_record
from .writing import Changes, Result, listed

FORMAT_VERSION = 3
# As sources of size factors: a cell's total over some of its features, or that of its means.
GENE_EXPRESSION_TOTAL, SELECTED_GENES, MEAN_TOTAL = "gene expression", "selected genes", "means"
REFIT = "Fit again with `scp.pp.recipe` or `scp.pp.fit_nb`."
_STATUS_NAMES = [status.name for status in Status]
_VECTORS, _MATRICES = ("phi", "phi_raw", "slope", "factors"), ("coefficients", "absent")
_DEFAULT_SETTINGS = {
    "size_factors": "",
    "split_by": "",
    "splits": [],
    "design": "",
    "dispersion": "given",
    "allow_fractional": False,
}
_ROUNDING = 1e-7  # Stored totals may have been cast to float32.
_COUNTS_CHANGED = (
    "The counts have changed since the fit. If they have only moved, say where with `use=`. "
    f"If not: {REFIT}"
)


def collapsed(values: Array) -> Any:
    """One number if all splits share it."""
    return float(values[0]) if (values == values[0]).all() else values.copy()


@dataclass(frozen=True)
class ModelRecord:
    """A model on its way into an AnnData."""

    model: Model
    settings: dict[str, Any]  # at least "method", "use" and "n_columns"
    entries: Changes  # further `nb_*` entries that it needs, among them the totals of the counts

    @classmethod
    def of_stored(cls, adata: AnnData, fitted: "LoadedModel") -> "ModelRecord":
        """To store another model of the same counts, and with the same recipe."""
        further = "nb_total", "nb_column", "nb_batch", "nb_mask", "nb_regressors"
        places = map(Place.of, fitted.settings["entries"])
        entries = {place: in_memory(read(adata, place)) for place in places if place.key in further}
        entries = {p: v.to_numpy() if isinstance(v, pd.Series) else v for p, v in entries.items()}
        return cls(fitted.model, fitted.settings, entries)

    @cached_property
    def _arrays(self) -> Changes:
        model, is_split = self.model, bool(self.settings.get("split_by"))
        own = {"phi": model.phi, **model.stored_arrays()}
        arrays: dict[tuple[str, str], Any] = {
            ("obs", "size_factor"): model.size_factors,
            ("var", "status"): pd.Categorical.from_codes(_overall(model.status), _STATUS_NAMES),
        }
        if is_split:
            arrays["obs", "split"], arrays["varm", "status"] = model.split, model.status.T
        if model.design is not None:
            arrays["obsm", "design"] = sparse.csr_matrix(model.design.matrix)
        for name, values in own.items():
            if name == "levels":
                arrays["obsm", name] = sparse.csr_matrix(values)
            elif name in _VECTORS and not is_split:
                arrays["var", name] = values[0]
            else:
                arrays["varm", name] = values.reshape(-1, model.n_genes).T
        return {Place(c, f"nb_{name}"): values for (c, name), values in arrays.items()}

    @cached_property
    def id(self) -> str:
        """Made from the content, so that the same fit writes the same file."""
        model, digest = self.model, blake2b(self.settings["method"].encode(), digest_size=8)
        digest.update(model.residual_settings.tobytes())
        for place, values in (self._arrays | self.entries).items():
            if isinstance(values, np.ndarray) and (place in self._arrays or "total" in place.key):
                digest.update(values.tobytes())
        return digest.hexdigest()

    @cached_property
    def record(self) -> dict[str, Any]:
        model = self.model
        record = {
            **_DEFAULT_SETTINGS,
            **self.settings,
            "fit_id": self.id,
            "n_obs": len(model.size_factors),
            "total": float(self.entries[Place("obs", "nb_total")].sum()),
            "clip": collapsed(model.clip),
            "variance_floor": collapsed(model.floor),
            "amplification": collapsed(model.amplification),
            "format_version": FORMAT_VERSION,
            "version": __version__,
        }
        if model.rank is not None:
            record["rank"] = model.rank
        if model.design is not None:
            record["design_columns"] = list(model.design.columns)
        return record

    def results(self, adata: AnnData) -> list[Result]:
        """The model. An integration ends, as do default residuals and checks of other cells."""
        ids = pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), [self.id])
        entries = {Place("obs", "nb_fit_id"): ids, **self.entries, **self._arrays}
        in_use = [self.settings.get(key) for key in ("use", "mean", "entry_dispersion")]
        results = [Result("model", "nb", self.record, entries, in_use)]
        results += [Result("integration", key, None) for key in listed(adata, "integration")]
        # Some records count the empty cells, and some do not.
        least = min(np.count_nonzero(entries[Place("obs", "nb_total")]), self.model.n_cells)
        for kind, key in (("residuals", "pearson_residuals"), ("check", "fit_check")):
            if key in listed(adata, kind):
                is_as_many = least <= read_record(adata, key).get("n_obs", -1) <= adata.n_obs
                if not is_as_many or len(_fit_ids(adata)) > 1:
                    results.append(Result(kind, key, None, kept=in_use))
        return results


def _fit_ids(adata: AnnData) -> set[Any]:
    place = Place("obs", "nb_fit_id")
    return set(read(adata, place).astype("category").unique()) if exists(adata, place) else set()


def _overall(status: Array) -> Array:
    """The worst status among the splits that have the gene, or else that some split lacks it."""
    lacking = status == Status.all_zero
    worst = np.where(lacking, Status.absent_in_group, status).max(axis=0)
    return np.where(lacking.all(axis=0), Status.all_zero, worst)


def load_settings(adata: AnnData) -> dict[str, Any]:
    """`uns["nb"]`, once it is clear that all these cells were fitted together."""
    settings, ids = read_record(adata, "nb"), _fit_ids(adata)
    if settings.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(
            f"This model was stored by scpearson {settings['version']}. Upgrade to open it."
        )
    if len(ids) > 1:
        raise ValueError(
            f"The cells of this AnnData come from different fits, as after a `concat`. {REFIT}"
        )
    if "fit_id" not in settings:
        raise ValueError(
            f"`uns['nb']` is gone, as after a `concat`, so the model is incomplete. {REFIT}"
            if ids
            else "There is no fitted model. Run `scp.pp.recipe` or `scp.pp.fit_nb` first."
        )
    has_grown = adata.n_obs > settings["n_obs"] or adata.n_vars > settings["n_columns"]
    if has_grown or ids - {settings["fit_id"]}:
        raise ValueError(
            "This AnnData has cells or genes that its model was not fitted to, as after a "
            f"`concat`. {REFIT}"
        )
    return settings_of_format_1(settings) if settings["format_version"] == 1 else settings


def read_entry(adata: AnnData, settings: dict[str, Any], container: str, name: str) -> Any:
    """One `nb_*` entry of the model, or None if it has no such entry."""
    place = Place(container, f"nb_{name}")
    if str(place) not in settings["entries"]:
        return None
    if not exists(adata, place):
        raise ValueError(f"The stored model is incomplete: it lacks {place}. {REFIT}")
    return in_memory(read(adata, place))


def load_fields(adata: AnnData, settings: dict[str, Any]) -> dict[str, Any]:
    """The stored fields of a `Model`, by name."""
    n_splits = max(len(settings["splits"]), 1)
    fields: dict[str, Any] = {}
    for name in ("status", *_VECTORS, *_MATRICES):
        if (values := read_entry(adata, settings, "varm", name)) is None:
            values = read_entry(adata, settings, "var", name)
        if name == "status" and not settings["split_by"]:
            values = values.astype("category").cat.set_categories(_STATUS_NAMES).cat.codes
        if values is not None:
            shape = (n_splits, -1) if name in _MATRICES else (-1,)
            dtype = {"status": np.int8, "absent": bool}.get(name, np.float64)
            fields[name] = np.asarray(values, dtype).T.reshape(*shape, adata.n_vars).copy()
    if (levels := read_entry(adata, settings, "obsm", "levels")) is not None:
        fields["levels"] = sparse.csr_array(levels)
        fields["levels"].check_format(full_check=True)
    design = read_entry(adata, settings, "obsm", "design")
    split = read_entry(adata, settings, "obs", "split")
    return fields | {
        "size_factors": np.array(read_entry(adata, settings, "obs", "size_factor"), np.float64),
        "split": np.zeros(adata.n_obs, np.int32) if split is None else np.array(split, np.int32),
        "floor": np.full(n_splits, settings["variance_floor"], float),
        "clip": np.full(n_splits, settings["clip"], float),
        "amplification": np.full(n_splits, settings["amplification"], float),
        "design": None if design is None else Design.of(design, settings["design_columns"]),
        "rank": int(settings["rank"]) if "rank" in settings else None,
    }


def load_regression(adata: AnnData, settings: dict[str, Any]) -> Regression:
    model = Regression(**load_fields(adata, settings))
    if not model.is_consistent:
        raise ValueError(
            "The `nb_*` entries make no model: a shape differs from the fit's, a coefficient is "
            f"NaN, or a size factor or φ is negative or not finite. Put that right, or: {REFIT}"
        )
    return model


class LoadedModel(NamedTuple):
    counts: Counts
    model: Model
    settings: dict[str, Any]

    def cached(self) -> "LoadedModel":
        return self._replace(counts=self.counts.cached())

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


def _verify_counts(
    adata: AnnData, settings: dict[str, Any], counts: Counts, cell_totals: Any, gene_totals: Array
) -> None:
    """Totals may fall only by what the dropped cells or genes held."""
    n_columns = counts.matrix.shape[1]
    cells, genes = (
        read_entry(adata, settings, axis, "total").astype(float) for axis in ("obs", "var")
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
    fields = load_fields(adata, settings)
    genes = np.flatnonzero(fields["status"][0] != Status.not_fitted)
    if not len(genes):
        raise ValueError(f"All these genes were outside the `mask` of the stored model. {again}")
    if len(places) == 1:
        gene_dispersions(adata, "phi", "var.nb_phi", genes)
    kind = "phi" if "phi" in settings else "theta"
    found, stored = inspect_parameters(counts, genes, kind), fields["size_factors"]
    fields["size_factors"] = np.where(stored > 0, stored, found.size_factors)
    fields["status"] = found.status
    model = Supplied(
        **fields, n_observed=found.n_observed, mean_totals=found.mean_totals, kind=kind
    )
    return LoadedModel(counts.without_checks(), model, settings)


def load_fit(adata: AnnData, use: Any, n_jobs: int | None, *, reuse_model: bool) -> LoadedModel:
    settings = load_settings(adata)
    if adata.n_obs < settings["n_obs"] and not reuse_model:
        raise ValueError(
            f"The model was fitted to {settings['n_obs']:,} cells, and {adata.n_obs:,} are left. "
            f"{REFIT} That is right after filtering, and for a subclustering. To keep this "
            "model, pass reuse_model=True."
        )
    use, fractional = settings["use"] if use is None else use, settings["allow_fractional"]
    counts = open_counts(adata, use, fractional, n_jobs, _COUNTS_CHANGED)
    counts = replace(counts, verify=partial(_verify_counts, adata, settings, counts))
    if "mean" in settings:
        return _load_supplied(adata, settings, counts)
    model = load_regression(adata, settings)
    if settings["size_factors"] == GENE_EXPRESSION_TOTAL:
        counts = counts.ignoring(model.size_factors == 0)
    return LoadedModel(counts, model, settings)


def mean_counts(adata: AnnData, fitted: LoadedModel) -> Array:
    """Each gene's mean under the model, which may have had more cells."""
    totals = read_entry(adata, fitted.settings, "var", "total").to_numpy(float)
    n_fitted = max(fitted.model.n_cells + fitted.settings["n_obs"] - adata.n_obs, 1)
    return fitted.model.mean_counts(totals / n_fitted)
