"""The settings of gene selection and PCA: each flavor's, and those that a recipe left behind."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._kernels.compilation import Array
from .._models.design import Design
from . import arguments
from .arguments import Labels
from .designs import DesignSpec, read_regressors
from .entries import read_mask
from .places import Place
from .schema import ModelRecord, read_entry


class _Default:
    """The default of a keyword for which None has a meaning of its own."""

    def __repr__(self) -> str:
        return "<default>"


DEFAULT: Any = _Default()


def _tight_clip(n_cells: int) -> float:
    """√(n/30) alone would cut into real markers below 3,000 cells."""
    return max(float(np.sqrt(n_cells / 30)), 10.0)


def _wide_clip(n_cells: Array) -> float:
    return max(float(np.sqrt(n_cells.sum())), 10.0)


@dataclass(frozen=True)
class Flavor:
    """A clip of None is that of the model."""

    method: str = "analytic"
    n_top_genes: int = 2000
    ranking_clip: Callable[[Array], Any] = lambda _: None  # from the cells in each batch
    tighter_clip: Callable[[int], float] = lambda _: np.inf  # for a second ranking
    pca_clip: Callable[[int], Any] = lambda _: None
    # With fewer in all, a gene's residuals are a few spikes, and cells that share some by chance
    # pass for a type.
    least_molecules: int = 0
    embeds_by_batch: bool = False
    depth_from_selected: bool = False
    denoise: bool = False


FLAVORS = {
    "recommended": Flavor(
        ranking_clip=_wide_clip,
        tighter_clip=_tight_clip,
        pca_clip=_tight_clip,
        least_molecules=10,
        denoise=True,
    ),
    "scanpy": Flavor(
        n_top_genes=1000,
        ranking_clip=np.sqrt,
        pca_clip=np.sqrt,
        depth_from_selected=True,
    ),
    "seurat": Flavor(
        "sct_v2", 3000, np.sqrt, pca_clip=lambda n: np.sqrt(n / 30), embeds_by_batch=True
    ),
}
_READERS: dict[str, Callable[[AnnData, Any], Any]] = {
    "flavor": lambda _, value: value and arguments.choice(value, "flavor", FLAVORS),
    "n_top_genes": lambda _, value: arguments.whole_number(value, "n_top_genes", 1),
    "n_comps": lambda _, value: arguments.whole_number(value, "n_comps", 1),
    "clip": lambda _, value: arguments.read_clip(value),
    "denoise": lambda _, value: arguments.flag(value, "denoise"),
    "batch": lambda adata, v: None if v is None else arguments.read_labels(adata, v, "batch"),
    "mask": lambda adata, value: None if value is None else read_mask(adata, value),
    "regress_out": read_regressors,
}
_PLAIN_VALUES = "flavor", "n_top_genes", "n_comps", "clip", "denoise"


@dataclass(frozen=True)
class Steps:
    """How to select genes and embed cells. None leaves a value to the flavor."""

    flavor: str | None = None
    n_top_genes: int | None = None
    n_comps: int = 50
    clip: float | None = None
    denoise: bool | None = None
    batch: Labels | None = None
    mask: Array | None = None  # the positions of the genes that may be selected
    regress_out: DesignSpec | None = None

    @property
    def rules(self) -> Flavor:
        return FLAVORS[self.flavor] if self.flavor else Flavor()

    def updated(self, adata: AnnData, **keywords: Any) -> "Steps":
        """With the keywords that the user passed."""
        given = {name: value for name, value in keywords.items() if value is not DEFAULT}
        return replace(self, **{name: _READERS[name](adata, v) for name, v in given.items()})

    def stored_with(self, record: ModelRecord) -> ModelRecord:
        """Arrays are stored by value, so that no formula from a file is ever evaluated."""
        recipe = {name: v for name in _PLAIN_VALUES if (v := getattr(self, name)) is not None}
        entries, model = dict(record.entries), record.model
        if self.batch is not None:
            recipe["batch"], entries[Place("obs", "nb_batch")] = self.batch.source, self.batch.codes
            recipe["batches"] = self.batch.names
        if self.mask is not None:
            entries[Place("var", "nb_mask")] = np.isin(np.arange(model.n_genes), self.mask)
        if self.regress_out is not None:
            matrix = self.regress_out.build(model.size_factors > 0).matrix
            recipe["regress_out"] = self.regress_out.text
            entries[Place("obsm", "nb_regressors")] = sparse.csr_matrix(matrix)
        return replace(record, settings=record.settings | {"recipe": recipe}, entries=entries)

    @classmethod
    def of_recipe(cls, adata: AnnData, settings: dict[str, Any]) -> "Steps":
        """Those of the recipe that made the stored model, or the plain ones."""
        recipe = settings.get("recipe", {})
        steps = cls().updated(adata, **{k: recipe[k] for k in _PLAIN_VALUES if k in recipe})
        if (batch := read_entry(adata, settings, "obs", "batch")) is not None:
            codes, present = pd.factorize(batch, sort=True)
            names = [str(recipe["batches"][code]) for code in present]
            steps = replace(steps, batch=Labels(codes.astype(np.int32), names, recipe["batch"]))
        if (mask := read_entry(adata, settings, "var", "mask")) is not None:
            steps = replace(steps, mask=np.flatnonzero(mask))
        if (matrix := read_entry(adata, settings, "obsm", "regressors")) is not None:
            steps = replace(
                steps, regress_out=DesignSpec(recipe["regress_out"], Design.of(matrix).take)
            )
        return steps
