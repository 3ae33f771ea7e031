"""The stored model: where each array goes, and how it comes back."""

from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._blocks.resources import serial_blas
from .._kernels.compilation import Array
from .._models.design import Design
from .._models.model import Model, Status
from .._models.regression import Regression
from .._version import __version__
from .ownership import MODEL, constant_column, further_entries
from .places import Place, exists, in_memory, keys, read, read_record
from .writing import Changes, without_earlier

FORMAT_VERSION = 2
# As sources of size factors: a cell's total over some of its features, or that of its means.
GENE_EXPRESSION_TOTAL, SELECTED_GENES, MEAN_TOTAL = "gene expression", "selected genes", "means"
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


@serial_blas()
def checksum(rows: Any) -> Array:
    """A number for each row, which stays with its cell or gene and shows if the row was edited."""
    return rows @ np.sqrt(np.arange(2, rows.shape[1] + 2))


def _bounded(values: Array) -> Array:
    """Positive and finite, in place, so that no term of a checksum cancels or drowns the others."""
    values += 1
    return np.fmin(np.abs(values, out=values), 1e6, out=values)


def _checksums(model: Model) -> dict[str, Array]:
    arrays = model.stored_arrays()
    designs = [] if model.design is None else [model.design.matrix]
    designs += [arrays["levels"]] if "levels" in arrays else []
    by_cell = checksum(np.column_stack([np.log(model.size_factors + 1e-300), model.split]))
    by_cell += sum(checksum(design.arcsinh()) for design in designs)
    per_gene = [model.phi, model.status, *(arrays[n] for n in ("slope", *_MATRICES) if n in arrays)]
    by_gene = np.vstack([each.reshape(-1, model.n_genes) for each in per_gene], dtype=np.float64)
    shared = checksum(_bounded(model.residual_settings.flatten())[None])
    return {"obs": by_cell, "var": checksum(_bounded(by_gene).T) + shared}


@dataclass(frozen=True)
class ModelRecord:
    """A model on its way into an AnnData."""

    model: Model
    settings: dict[str, Any]  # at least "method", "use", "call" and "n_columns"
    entries: Changes  # further `nb_*` entries that it needs, among them the totals of the counts
    inputs: Changes = field(default_factory=dict)  # supplied values that had no place of their own

    @cached_property
    def _arrays(self) -> Changes:
        model, is_split = self.model, bool(self.settings.get("split_by"))
        own = {"phi": model.phi, **model.stored_arrays()}
        arrays: dict[tuple[str, str], Any] = {
            ("obs", "size_factor"): model.size_factors,
            ("var", "status"): pd.Categorical.from_codes(_overall(model.status), _STATUS_NAMES),
            **{(axis, "checksum"): values for axis, values in _checksums(model).items()},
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
        digest = blake2b(self.settings["method"].encode(), digest_size=8)
        for place, values in (self._arrays | self.entries).items():
            if place.key.endswith(("checksum", "total")):
                digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()

    @cached_property
    def record(self) -> dict[str, Any]:
        model = self.model
        ids = Place("obs", "nb_fit_id"), Place("var", "nb_fit_id")
        record = {
            **_DEFAULT_SETTINGS,
            **self.settings,
            "fit_id": self.id,
            "n_obs": len(model.size_factors),
            "total": float(self.entries[Place("obs", "nb_total")].sum()),
            "clip": collapsed(model.clip),
            "variance_floor": collapsed(model.floor),
            "amplification": model.amplification,
            "entries": sorted(map(str, [*ids, *self._arrays, *self.entries])),
            "format_version": FORMAT_VERSION,
            "version": __version__,
        }
        if model.rank is not None:
            record["rank"] = model.rank
        if model.design is not None:
            record["design_columns"] = list(model.design.columns)
        return record

    def changes(self, adata: AnnData) -> Changes:
        """They replace whatever an earlier fit left, but for what this one reads."""
        ids = {
            Place(axis, "nb_fit_id"): constant_column(self.id, n)
            for axis, n in zip(("obs", "var"), adata.shape, strict=True)
        }
        in_use = [self.settings.get(key) for key in ("use", "mean", "entry_dispersion")]
        earlier = {p: None for p in without_earlier(adata, MODEL) if str(p) not in in_use}
        own = ids | self.entries | self._arrays | self.inputs
        own |= further_entries(own, adata.n_obs)
        return earlier | own | {Place("uns", "nb"): self.record}


def _overall(status: Array) -> Array:
    """The worst status among the splits that have the gene, or else that some split lacks it."""
    lacking = status == Status.all_zero
    worst = np.where(lacking, Status.absent_in_group, status).max(axis=0)
    return np.where(lacking.all(axis=0), Status.all_zero, worst)


def _from_format_1(settings: dict[str, Any]) -> dict[str, Any]:
    """It has no checksums or grand total, and its recipes stored the model of their PCA."""
    call = f"fit_nb(adata, method={settings['method']!r}"
    if "flavor" in settings:
        call = f"recipe(adata, flavor={settings['flavor']!r}"
    elif settings["method"] in ("supplied", "pydeseq2"):
        call = "fit_nb(adata"
    settings = {"entries" if key == "pieces" else key: value for key, value in settings.items()}
    sources = {"size_factors": MEAN_TOTAL} if settings["method"] == "supplied" else {}
    return (
        settings | sources | {"amplification": 1.0, "total": np.inf, "call": f"scp.pp.{call}, ...)"}
    )


def refit_advice(settings: dict[str, Any]) -> str:
    return f"Fit again with `{settings.get('call', 'scp.pp.fit_nb')}`."


def load_settings(adata: AnnData) -> dict[str, Any]:
    """`uns["nb"]`, once it is clear that the AnnData holds all of exactly one model."""
    ids: set[Any] = set()
    for axis in ("obs", "var"):
        if "nb_fit_id" in keys(adata, axis):
            ids.update(read(adata, Place(axis, "nb_fit_id")).astype("category").unique())
    settings = read_record(adata, "nb")
    if settings.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(
            f"This model was stored by scpearson {settings['version']}. Upgrade to open it."
        )
    settings = _from_format_1(settings) if settings.get("format_version") == 1 else settings
    refit = refit_advice(settings)
    if len(ids) > 1:
        raise ValueError(
            "The cells or genes of this AnnData come from different fits, as after a `concat`. "
            f"{refit} The `split_by` of `fit_nb` gives each sample a model of its own."
        )
    if not {"entries", "fit_id"} <= set(settings):
        raise ValueError(
            f"`uns['nb']` is gone, as after a `concat`, so the model is incomplete. {refit}"
            if ids
            else "There is no fitted model. Run `scp.pp.recipe` or `scp.pp.fit_nb` first."
        )
    if missing := [each for each in settings["entries"] if not exists(adata, Place.of(each))]:
        raise ValueError(f"The stored model is incomplete: it lacks {', '.join(missing)}. {refit}")
    if ids != {settings["fit_id"]} or adata.n_obs > settings["n_obs"]:
        raise ValueError(
            f"This AnnData has cells that its model was not fitted to, as after a `concat`. {refit}"
        )
    return settings


def read_entry(adata: AnnData, settings: dict[str, Any], container: str, name: str) -> Any:
    """One `nb_*` entry of the model, or None if it has no such entry."""
    place = Place(container, f"nb_{name}")
    return in_memory(read(adata, place)) if str(place) in settings["entries"] else None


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
            fields[name] = np.asarray(values).T.reshape(*shape, adata.n_vars).copy()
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


def _edited(settings: dict[str, Any], where: str) -> ValueError:
    return ValueError(
        f"The `nb_*` entries of the stored model have been changed{where}. "
        f"{refit_advice(settings)} To use values of your own, pass them to the fit as "
        "`size_factors`, `phi` or `clip`."
    )


def require_unedited(adata: AnnData, settings: dict[str, Any], model: Model) -> None:
    with np.errstate(invalid="ignore"):
        checksums = _checksums(model)
    for axis, found in checksums.items():
        stored = read_entry(adata, settings, axis, "checksum")
        if stored is not None and not (same := np.isclose(found, stored, 1e-12, 1e-9)).all():
            raise _edited(settings, f", first for {stored.index[same.argmin()]!r} in {axis}")


def load_regression(adata: AnnData, settings: dict[str, Any]) -> Regression:
    model = Regression(**load_fields(adata, settings))
    if not model.is_consistent:
        raise _edited(settings, "")
    require_unedited(adata, settings, model)
    return model
