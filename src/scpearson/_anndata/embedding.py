"""The third step: from a model and genes to a PCA, under scanpy's keys. Nothing here writes."""

import os
import sys
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from .._analyses.denoising import Denoiser, noise_edge
from .._analyses.pca import Components, principal_components, without_factors
from .._blocks.resources import limited_openmp, warn
from .._kernels.compilation import Array
from .._models.design import Design
from .._models.model import Model, Status
from .designs import DesignSpec
from .flavors import Steps
from .places import Place, exists, in_memory, keys, read, read_record
from .schema import GENE_EXPRESSION_TOTAL, LoadedModel, collapsed
from .writing import Changes, Result, listed

DEFAULT_KEYS = {"X_pca": "PCs", "pca": "pca"}  # of obsm and varm, in scanpy 1 and 2
NOVELTY = Place("obs", "novelty")


def default_key() -> str:
    """The key of obsm that scanpy's active preset uses. Without a preset, importing it can wait."""
    if "scanpy" not in sys.modules and "SCANPY_PRESET" not in map(str.upper, os.environ):
        return "X_pca"
    preset = getattr(import_module("scanpy").settings, "preset", None)
    return getattr(getattr(preset, "pca", None), "key_added", None) or "X_pca"


def spellings(adata: AnnData, key: str) -> list[str]:
    """`key`, and the other preset's if it would be left with older PCs for scanpy to pick up."""
    in_use = {Place("obsm", "X_pca"), *listed(adata, "pca").get("pca", [])}
    others = (Place("obsm", each) for each in DEFAULT_KEYS)
    return list({key, default_key(), *(p.key for p in others if p in in_use and exists(adata, p))})


def _without_projection(adata: AnnData, key: str) -> list[Result]:
    """Ends the record of a projection whose coordinates are being replaced. Novelty still holds."""
    projected = read_record(adata, "projection").get("key", "X_pca")
    replaced = projected == key or {projected, key} <= set(DEFAULT_KEYS)
    if not replaced or (entries := listed(adata, "projection").get("projection")) is None:
        return []
    kept = {place: read(adata, place) for place in entries if exists(adata, place)}
    return [
        Result("projection", "projection", None),
        Result("projection", "novelty", {} if kept else None, kept),
    ]


class Embedding(NamedTuple):
    scores: Array
    loadings: Array  # all genes × components
    center: Array  # each gene's mean residual; NaN if it was not used
    record: dict[str, Any]

    def results(self, adata: AnnData, key: str) -> list[Result]:
        is_default = key in DEFAULT_KEYS
        entries: Changes = {Place("var", "pca_center"): self.center} if is_default else {}
        for each in spellings(adata, key) if is_default else [key]:
            entries[Place("obsm", each)] = self.scores
            entries[Place("varm", DEFAULT_KEYS.get(each, each))] = self.loadings
        result = Result("pca", "pca" if is_default else key, self.record, entries)
        return [result, *_without_projection(adata, key)]


def nuisance_design(regressors: DesignSpec | None, model: Model) -> Design:
    """What is taken off residuals: their mean, and any regressors."""
    intercept = Design.intercept(len(model.size_factors))
    if regressors is None:
        return intercept
    return intercept.hstack(regressors.build(model.size_factors > 0))


def _modelled_in_every_split(model: Model, genes: Array) -> Array:
    used = genes[(model.status[model.cells_per_split > 0][:, genes] < Status.few_cells).all(axis=0)]
    if 0 < len(used) < 0.8 * len(genes):
        warn(
            f"As in Seurat, the PCA uses only genes seen in 5 cells of every batch: {len(used):,} "
            f"of the {len(genes):,} selected. Merge or drop small batches, or use the default "
            "flavor."
        )
    return used


def _with_depth_of_own_genes(fitted: LoadedModel) -> tuple[LoadedModel, Array]:
    """With the totals of its genes as size factors, and what scales them to the model's."""
    counts, model, settings = fitted
    depths = counts.depths(counts.columns)[0]
    old, new = (np.bincount(model.split, s, model.n_splits) for s in (model.size_factors, depths))
    scale = np.divide(old, new, out=np.ones(len(new)), where=new > 0)
    model = replace(model, size_factors=depths * scale[model.split])
    return LoadedModel(counts.without_checks(), model, settings), scale


def _signal(found: Components, size_factors: Array, depth_shares: Array) -> dict[str, Any]:
    edge = noise_edge(found, size_factors, depth_shares)
    n_signal, n_comps = int((found.variance > edge).sum()), len(found.variance)
    may_go_on = n_signal == n_comps < min(found.df, len(found.loadings))
    return {"noise_edge": edge, "n_signal": n_signal, "signal_may_go_on": may_go_on}


def embed(
    adata: AnnData,
    fitted: LoadedModel,
    genes: Array,
    steps: Steps,
    mask_name: str,
    mean_counts: Array,
) -> Embedding:
    rules, n_genes = steps.rules, fitted.model.n_genes
    record: dict[str, Any] = {}
    design = nuisance_design(steps.regress_out, fitted.model)
    genes = genes[(fitted.model.status[:, genes] < Status.all_zero).any(axis=0)]
    if rules.embeds_by_batch and fitted.model.factors is None:
        design = design.interact(fitted.model.split)
        genes = _modelled_in_every_split(fitted.model, genes)
    fitted = fitted.select(genes)
    clip = steps.clip or rules.pca_clip(fitted.model.n_cells)
    has_totals = fitted.settings["size_factors"] in ("", GENE_EXPRESSION_TOTAL)
    if rules.depth_from_selected and has_totals and len(genes):
        fitted, scale = _with_depth_of_own_genes(fitted)
        record["depth_scale"] = collapsed(scale)
    model = fitted.model.clipped_at(clip)
    found = principal_components(fitted.counts, model, design, steps.n_comps)
    depth = max(model.size_factors.sum() / model.n_cells, mean_counts[genes].sum())
    record |= _signal(found, model.depths, has_totals * mean_counts[genes] / depth)
    scores = without_factors(found.scores, found, model)
    if rules.denoise if steps.denoise is None else steps.denoise:
        denoiser = Denoiser.estimate(found, model, mean_counts[genes], record["noise_edge"])
        scores, record["denoise"] = denoiser.apply(scores, model.depths), denoiser._asdict()
        if (movable := np.asarray(fitted.settings.get("shifted", False))).any():
            from .._analyses import matching  # scikit-learn loads slowly.

            sample = matching.sample_cells(model, adata.obs_names)
            with limited_openmp(fitted.counts.n_threads):
                if len(np.unique(model.split[sample])) > 1:  # Batches may have been dropped.
                    matching.shift_clusters(scores, denoiser, model, sample, movable)

    loadings, center = np.zeros((n_genes, len(found.variance))), np.full(n_genes, np.nan)
    loadings[genes], center[genes] = found.loadings, found.coefficients[0]
    record |= {
        "variance": found.variance,
        "variance_ratio": found.variance / max(found.gene_variances.sum(), 1e-300),
        "params": {
            "zero_center": True,
            "mask_var": mask_name or None,
            "use_highly_variable": bool(mask_name),
        },
        "clip": collapsed(model.clip),
        "regress_out": "" if steps.regress_out is None else steps.regress_out.text,
        "n_genes": len(genes),
        "fit_id": fitted.settings["fit_id"],
    }
    return Embedding(scores, loadings, center, record)


class StoredPCA(NamedTuple):
    genes: Array
    loadings: Array
    center: Array
    record: dict[str, Any]


def load_pca(adata: AnnData, whose: str = "AnnData") -> StoredPCA:
    again, record = f"Run `scp.pp.pca` on the {whose}.", read_record(adata, "pca")
    places = [Place("varm", key) for key in DEFAULT_KEYS.values()]
    own = listed(adata, "pca").get("pca", [])
    stored = sorted((p for p in places if exists(adata, p)), key=lambda p: p not in own)
    if not record or not stored:
        raise ValueError(f"The {whose} has no PCA. {again}")
    if "fit_id" not in record or "pca_center" not in keys(adata, "var"):
        raise ValueError(f"The {whose}'s PCs were overwritten, or made by something else. {again}")
    if record["fit_id"] != read_record(adata, "nb")["fit_id"]:
        raise ValueError(f"The {whose}'s PCs belong to an earlier fit than its model. {again}")
    center = read(adata, Place("var", "pca_center")).to_numpy(float)
    genes = np.flatnonzero(~np.isnan(center))
    if len(genes) != record["n_genes"]:
        raise ValueError(f"Genes that its PCA used have been dropped from the {whose}. {again}")
    loadings = np.asarray(in_memory(read(adata, stored[0])), np.float64)
    return StoredPCA(genes, loadings[genes], center[genes], record)
