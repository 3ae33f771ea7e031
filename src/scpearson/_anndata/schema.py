"""The stored model: where each piece goes, and how it comes back."""

from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._kernels.compilation import Array
from .._models.design import Design
from .._models.model import Model, Regression, Status
from .._models.supplied import Supplied
from .._version import __version__
from .places import Place, in_memory, keys, read

FORMAT_VERSION = 1
SELECTED_GENES = "selected genes"  # as the source of size factors: the total of those alone
REFIT = "Fit again with `scp.pp.fit_nb`."
_PIECES = {
    "obs": ("fit_id", "total", "size_factor", "split"),
    "var": ("fit_id", "total", "status", "phi", "phi_raw", "slope", "mean"),
    "obsm": ("design", "levels"),
    "varm": ("status", "phi", "phi_raw", "slope", "coefficients", "absent"),
    "layers": ("mean", "dispersion"),
}
_STATUS_NAMES = [status.name for status in Status]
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
    settings: dict[str, Any]  # at least "method" and "use"
    cell_totals: Array
    gene_totals: Array
    n_columns: int  # of the matrix that the cell totals were taken from
    extras: dict[Place, Any] = field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        """Made from the content, so that the same fit writes the same file."""
        model = self.model
        digest = blake2b(self.settings["method"].encode(), digest_size=8)
        per_gene = getattr(model, "coefficients", self.gene_totals)
        for array in (
            model.size_factors,
            model.split,
            model.phi,
            model.floor,
            model.clip,
            per_gene,
        ):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    @property
    def record(self) -> dict[str, Any]:
        model = self.model
        record = {
            **_DEFAULT_SETTINGS,
            **self.settings,
            "fit_id": self.id,
            "n_obs": len(model.size_factors),
            "n_columns": self.n_columns,
            "clip": collapsed(model.clip),
            "variance_floor": collapsed(model.floor),
            "format_version": FORMAT_VERSION,
            "version": __version__,
        }
        if model.rank is not None:
            record["rank"] = model.rank
        if model.design is not None:
            record["design_columns"] = list(model.design.columns)
        return record

    def _pieces(self) -> dict[tuple[str, str], Any]:
        model, is_split = self.model, bool(self.settings.get("split_by"))
        pieces: dict[tuple[str, str], Any] = {
            (axis, "fit_id"): pd.Categorical.from_codes(np.zeros(length, np.int8), [self.id])
            for axis, length in (("obs", len(model.size_factors)), ("var", model.n_genes))
        }
        pieces["obs", "total"], pieces["var", "total"] = self.cell_totals, self.gene_totals
        pieces["obs", "size_factor"] = model.size_factors
        pieces["var", "status"] = pd.Categorical.from_codes(_overall(model.status), _STATUS_NAMES)
        if is_split:
            pieces["obs", "split"], pieces["varm", "status"] = model.split, model.status.T
        for name in ("phi", "phi_raw", "slope"):
            if (values := getattr(model, name, None)) is not None:
                pieces["varm" if is_split else "var", name] = values.T if is_split else values[0]
        for name in ("coefficients", "absent"):
            if (values := getattr(model, name, None)) is not None:
                pieces["varm", name] = values.reshape(-1, model.n_genes).T
        if model.design is not None:
            pieces["obsm", "design"] = sparse.csr_matrix(model.design.matrix)
        if (levels := getattr(model, "levels", None)) is not None:
            pieces["obsm", "levels"] = sparse.csr_matrix(levels)
        return pieces

    def changes(self) -> dict[Place, Any]:
        """Replace whatever an earlier fit left."""
        pieces = {
            Place(container, f"nb_{name}"): value
            for (container, name), value in self._pieces().items()
        }
        earlier = {
            Place(each, f"nb_{name}"): None for each, names in _PIECES.items() for name in names
        }
        record = {**self.record, "pieces": sorted(map(str, pieces))}
        return {**earlier, **pieces, **self.extras, Place("uns", "nb"): record}


def _overall(status: Array) -> Array:
    """The worst status among the splits that have the gene, or else that some split lacks it."""
    lacking = status == Status.all_zero
    worst = np.where(lacking, Status.absent_in_group, status).max(axis=0)
    return np.where(lacking.all(axis=0), Status.all_zero, worst)


def read_record(value: Any) -> dict[str, Any]:
    """A dict from `.uns`, with its arrays in memory."""
    return {key: in_memory(item) for key, item in value.items()}


def load_settings(adata: AnnData) -> dict[str, Any]:
    """`uns["nb"]`, once it is clear that the AnnData holds all of exactly one model."""
    ids: set[Any] = set()
    for axis in ("obs", "var"):
        if "nb_fit_id" in keys(adata, axis):
            ids.update(read(adata, Place(axis, "nb_fit_id")).astype("category").unique())
    if len(ids) > 1:
        raise ValueError(
            "The cells or genes of this AnnData come from different fits, as after a `concat`. "
            f"{REFIT} Its `split_by` gives each sample a model of its own."
        )
    if "nb" not in adata.uns:
        lost = "`uns['nb']` is gone, as after a `concat`, so the model is incomplete."
        raise ValueError(
            f"{lost} {REFIT}" if ids else "There is no fitted model. Run `scp.pp.fit_nb` first."
        )
    settings = read_record(adata.uns["nb"])
    if settings.get("format_version", 0) > FORMAT_VERSION:
        raise ValueError(
            f"This model was stored by scpearson {settings['version']}. Upgrade to open it."
        )
    missing = [
        piece
        for piece in settings.get("pieces", ["uns.nb"])
        if piece == "uns.nb" or piece.split(".")[1] not in keys(adata, piece.split(".")[0])
    ]
    if missing:
        raise ValueError(f"The stored model is incomplete: it lacks {', '.join(missing)}. {REFIT}")
    if ids != {settings["fit_id"]} or adata.n_obs > settings["n_obs"]:
        raise ValueError(
            f"This AnnData has cells that its model was not fitted to, as after a `concat`. {REFIT}"
        )
    return settings


def load_model(adata: AnnData, settings: dict[str, Any]) -> Model:
    stored = set(settings["pieces"])
    n_splits = max(len(settings["splits"]), 1)

    def piece(container: str, name: str) -> Any:
        place = Place(container, f"nb_{name}")
        return in_memory(read(adata, place)) if str(place) in stored else None

    def per_gene(name: str) -> Any:
        values = piece("varm", name)
        values = piece("var", name) if values is None else values
        return None if values is None else np.asarray(values).T.reshape(-1, adata.n_vars).copy()

    def per_column(name: str) -> Any:
        values = per_gene(name)
        return None if values is None else values.reshape(n_splits, -1, adata.n_vars)

    if settings["split_by"]:
        split, status = np.array(piece("obs", "split"), np.int32), per_gene("status")
    else:
        labels = piece("var", "status").astype("category").cat.set_categories(_STATUS_NAMES)
        split, status = np.zeros(adata.n_obs, np.int32), labels.cat.codes.to_numpy()[None]
    design, levels = piece("obsm", "design"), piece("obsm", "levels")
    shared = {
        "size_factors": np.array(piece("obs", "size_factor"), np.float64),
        "split": split,
        "phi": per_gene("phi"),
        "status": status,
        "floor": np.full(n_splits, settings["variance_floor"], float),
        "clip": np.full(n_splits, settings["clip"], float),
        "design": None if design is None else Design.of(design, settings["design_columns"]),
        "rank": int(settings["rank"]) if "rank" in settings else None,
    }
    if settings["method"] == "supplied":
        kind = "phi" if "phi" in settings else "theta"
        places = {"mean_place": settings["mean"], "dispersion_place": settings[kind]}
        return Supplied(**shared, **places, genes=np.arange(adata.n_vars), kind=kind)
    if levels is not None:
        levels = sparse.csr_array(levels)
        levels.check_format(full_check=True)
    model = Regression(
        **shared,
        coefficients=per_column("coefficients"),
        slope=per_gene("slope"),
        levels=levels,
        absent=per_column("absent"),
        phi_raw=per_gene("phi_raw"),
    )
    if not model.is_consistent:
        raise ValueError(f"The `nb_*` entries of the stored model have been changed. {REFIT}")
    return model
