"""A stored PCA: scanpy's keys, and what projecting into it needs besides."""

from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from .._analyses.pca import Components
from .._kernels.compilation import Array
from .places import Place, in_memory, keys, read
from .schema import collapsed, read_record


def loadings_checksum(loadings: Array) -> Array:
    """A number per gene that stays with it, and shows whether its loadings were replaced."""
    return loadings @ np.sqrt(np.arange(2, loadings.shape[1] + 2))


def spread_loadings(components: Components, genes: Array, n_genes: int) -> Array:
    loadings = np.zeros((n_genes, components.loadings.shape[1]))
    loadings[genes] = components.loadings
    return loadings


def pca_changes(
    components: Components,
    genes: Array,
    n_genes: int,
    *,
    mask: str,
    clip: Array,
    regress_out: str,
    fit_id: str,
    key: str = "X_pca",
) -> dict[Place, Any]:
    loadings = spread_loadings(components, genes, n_genes)
    center = np.full(n_genes, np.nan)
    center[genes] = components.coefficients[0]
    record = {
        "variance": components.variance,
        "variance_ratio": components.variance_ratio,
        "params": {
            "zero_center": True,
            "mask_var": mask or None,
            "use_highly_variable": bool(mask),
        },
        "clip": collapsed(clip),
        "regress_out": regress_out,
        "n_genes": len(genes),
        "fit_id": fit_id,
    }
    is_default = key == "X_pca"
    changes = {
        Place("obsm", key): components.scores,
        Place("varm", "PCs" if is_default else key): loadings,
        Place("uns", "pca" if is_default else key): record,
    }
    if is_default:
        changes[Place("var", "pca_center")] = center
        changes[Place("var", "pca_check")] = loadings_checksum(loadings)
    return changes


class Axes(NamedTuple):
    genes: Array
    loadings: Array
    center: Array
    clip: float


def load_axes(reference: AnnData, fit_id: str) -> Axes:
    again = "Run `scp.pp.pca` on the reference."
    if "pca" not in reference.uns or "PCs" not in reference.varm:
        raise ValueError(f"The reference has no PCA. {again}")
    record, loadings = (
        read_record(reference.uns["pca"]),
        np.asarray(in_memory(reference.varm["PCs"])),
    )
    ours = "fit_id" in record and {"pca_center", "pca_check"} <= set(keys(reference, "var"))
    if not ours or not np.allclose(
        loadings_checksum(loadings), read(reference, Place("var", "pca_check")), atol=1e-6
    ):
        raise ValueError(
            f"The reference's PCs were overwritten, or made by something else. {again}"
        )
    if record["fit_id"] != fit_id:
        raise ValueError(f"The reference's PCs belong to an earlier fit than its model. {again}")
    if record["regress_out"]:
        raise ValueError(
            "The reference's PCA used `regress_out`, which new cells cannot follow. "
            "Run `scp.pp.pca` on the reference without it."
        )
    center = read(reference, Place("var", "pca_center")).to_numpy()
    genes = np.flatnonzero(~np.isnan(center))
    if len(genes) != record["n_genes"]:
        raise ValueError(f"Genes that its PCA used have been dropped from the reference. {again}")
    return Axes(genes, loadings[genes], center[genes], float(record["clip"]))
