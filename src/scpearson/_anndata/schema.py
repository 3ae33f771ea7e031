"""The stored model: where each array goes, and how it comes back."""

from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._kernels.compilation import Array
from .._models.design import Design
from .._models.model import Model, Status
from .._models.regression import Regression
from .._version import __version__
from .migration import settings_of_format_1
from .places import Place, exists, in_memory, read, read_record
from .writing import Changes, Result, listed

FORMAT_VERSION = 3
# As sources of size factors: a cell's total over some of its features, or that of its means.
GENE_EXPRESSION_TOTAL, SELECTED_GENES, MEAN_TOTAL = "gene expression", "selected genes", "means"
REFIT = "Fit again with `scp.pp.recipe` or `scp.pp.fit_nb`."
_STATUS_NAMES = [status.name for status in Status]
_VECTORS, _MATRICES = ("phi", "phi_raw", "slope"), ("coefficients", "absent")
_DEFAULT_SETTINGS = {
    "size_factors": "",
    "split_by": "",
    "splits": [],
    "design": "",
    "dispersion": "given",
    "allow_fractional": False,
}


def collapsed(values: Array) -> Any:
    """One number if all splits share it."""
    return float(values[0]) if (values == values[0]).all() else values.copy()


@dataclass(frozen=True)
class ModelRecord:
    """A model on its way into an AnnData."""

    model: Model
    settings: dict[str, Any]  # at least "method", "use" and "n_columns"
    entries: Changes  # further `nb_*` entries that it needs, among them the totals of the counts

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
            "amplification": model.amplification,
            "format_version": FORMAT_VERSION,
            "version": __version__,
        }
        if model.rank is not None:
            record["rank"] = model.rank
        if model.design is not None:
            record["design_columns"] = list(model.design.columns)
        return record

    def results(self, adata: AnnData) -> list[Result]:
        """The model, and the end of the default residuals and check if those are of other cells."""
        ids = pd.Categorical.from_codes(np.zeros(adata.n_obs, np.int8), [self.id])
        entries = {Place("obs", "nb_fit_id"): ids, **self.entries, **self._arrays}
        in_use = [self.settings.get(key) for key in ("use", "mean", "entry_dispersion")]
        results = [Result("model", "nb", self.record, entries, in_use)]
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
    design, split = (
        read_entry(adata, settings, *at) for at in (("obsm", "design"), ("obs", "split"))
    )
    return fields | {
        "size_factors": np.array(read_entry(adata, settings, "obs", "size_factor"), np.float64),
        "split": np.zeros(adata.n_obs, np.int32) if split is None else np.array(split, np.int32),
        "floor": np.full(n_splits, settings["variance_floor"], float),
        "clip": np.full(n_splits, settings["clip"], float),
        "amplification": float(settings["amplification"]),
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
