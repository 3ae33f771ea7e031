"""The main jobs, side by side with scanpy, crest-sc, NumPy and R."""

from collections.abc import Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import scanpy as sc
from anndata import AnnData
from formulaic import model_matrix

import scpearson as scp

from .data import FOLDER, bare, kang_times_four, real
from .measure import Cost, fill_output, in_new_process, in_r, measure, row

Rows = Iterator[dict[str, str]]
TEN_COLUMNS = "~ condition + cell_type + log_depth"
_GENES_FOR_GLMGAMPOI = 300


def fit_and_layer(adata: AnnData, **fit: Any) -> AnnData:
    adata = bare(adata)
    scp.pp.fit_nb(adata, **fit)
    scp.pp.pearson_residuals(adata)
    return adata


def _with_depth(name: str) -> AnnData:
    adata = real(name)
    depth = np.asarray(adata.X.sum(axis=1, dtype=np.float64)).ravel()
    adata.obs["size"], adata.obs["log_depth"] = depth / depth.mean(), np.log(depth)
    return adata


def _new_process() -> Rows:
    read = f"import anndata; a = anndata.read_h5ad({str(FOLDER / 'pbmc3k.h5ad')!r})\n"
    ours = read + "import scpearson as scp; scp.pp.fit_nb(a); scp.pp.pearson_residuals(a)"
    theirs = read + "import scanpy as sc; sc.experimental.pp.normalize_pearson_residuals(a)"
    with TemporaryDirectory() as cache:
        cold = in_new_process(ours, NUMBA_CACHE_DIR=cache)
        warm = sorted(in_new_process(ours, NUMBA_CACHE_DIR=cache) for _ in range(5))[2]
    scanpy = sorted(in_new_process(theirs) for _ in range(5))[2]
    yield row("pbmc3k, new process, import to layer", warm, "scanpy", scanpy)
    yield row("compiling for that, once", Cost(cold.seconds - warm.seconds))
    recipe = read + "import scpearson as scp; scp.pp.recipe(a)"
    with TemporaryDirectory() as cache:
        cold, warm = (in_new_process(recipe, NUMBA_CACHE_DIR=cache) for _ in range(2))
    yield row("compiling for the recipe, once", Cost(cold.seconds - warm.seconds))
    ours, theirs = (
        min(in_new_process(f"import {names}") for _ in range(5))
        for names in ("anndata, scpearson", "anndata")
    )
    yield row("new process, import alone", ours, "importing anndata", theirs)


def residuals() -> Rows:
    large = kang_times_four()
    ours = measure(partial(fit_and_layer, large))
    scanpy = measure(lambda: sc.experimental.pp.normalize_pearson_residuals(bare(large)))
    yield row("kang × 4, fit and layer", ours, "scanpy", scanpy)
    yield row("the same", ours, "filling the output", measure(partial(fill_output, large.shape)))
    part = large[:30_000].copy()
    scanpy = measure(lambda: sc.experimental.pp.normalize_pearson_residuals(bare(part)))
    yield row(
        "30,000 cells, fit and layer", measure(partial(fit_and_layer, part)), "scanpy", scanpy
    )

    kang = real("kang_ifnb")
    scp.pp.fit_nb(kang, means_out="mu")
    mu, phi = kang.layers["mu"], np.full(kang.n_vars, 0.01, np.float32)
    ours = measure(lambda: scp.pp.pearson_residuals(kang, mean="mu", phi=phi, rank=1, out=True))
    numpy = measure(lambda: (kang.X.toarray() - mu) / np.sqrt(mu + phi * mu**2))
    yield row("kang_ifnb, supplied float32 means", ours, "NumPy", numpy)
    yield row("the same", ours, "copying the means", measure(mu.copy))
    yield from _new_process()


def _projection(values: np.ndarray, design: np.ndarray) -> np.ndarray:
    basis = np.linalg.qr(design)[0].astype(values.dtype)
    errors = values - basis @ (basis.T @ values)
    return (errors**2).sum(axis=0) / (len(design) - design.shape[1])


def linear_models() -> Rows:
    kang = _with_depth("kang_ifnb")
    kang.X = kang.X.log1p()
    kang.layers["dense"] = values = kang.X.toarray()
    design = np.asarray(model_matrix(TEN_COLUMNS, kang.obs), float)
    fit = partial(scp.tl.residual_variance, kang, design=TEN_COLUMNS)
    ours = {use: measure(partial(fit, use=use)) for use in ("X", "dense")}
    for dtype in ("float64", "float32"):
        numpy = measure(partial(_projection, values.astype(dtype), design))
        yield row("log1p of kang_ifnb, sparse", ours["X"], f"NumPy QR, {dtype}", numpy)
        yield row("the same, dense", ours["dense"], f"NumPy QR, {dtype}", numpy)

    bladder, formula = real("logexpr_bladderbatch"), "~ batch + cancer + outcome"
    bladder.X[np.random.default_rng(0).random(bladder.shape) < 0.1] = np.nan
    obs = bladder.obs.assign(batch="batch" + bladder.obs["batch"].astype(str))
    yield row(
        "bladderbatch, 10% missing",
        measure(lambda: scp.tl.residual_variance(bladder, design=formula)),
        "limma",
        in_r(f"limma:{formula}", bladder.X, obs),
    )


def fits() -> Rows:
    kang, airway = _with_depth("kang_ifnb"), _with_depth("bulk_airway")
    for method in ("sct_v2", "sct_v1"):
        ours = measure(partial(fit_and_layer, kang, method=method))
        yield row(f"{method}, fit and layer", ours, "sctransform", in_r(method, kang.X, kang.obs))
        yield row(f"{method}, fit alone", measure(partial(scp.pp.fit_nb, kang, method=method)))
    for work, adata, design, n_genes in (
        ("glm, ~ 1", kang, "~ 1", 4 * _GENES_FOR_GLMGAMPOI),
        ("glm, 10 columns, one continuous", kang, TEN_COLUMNS, _GENES_FOR_GLMGAMPOI),
        ("glm, bulk_airway", airway, "~ cell_line + dex", airway.n_vars),
    ):
        fit = partial(scp.pp.fit_nb, adata, method="glm", design=design, dispersion="gene")
        genes = np.random.default_rng(0).permutation(adata.n_vars)[:n_genes]
        sample = in_r(f"glmGamPoi:{design}", adata.X[:, genes], adata.obs)
        yield row(work, measure(fit), "glmGamPoi", Cost(sample.seconds * adata.n_vars / n_genes))


def designs() -> Rows:
    large, rng = kang_times_four(), np.random.default_rng(0)
    large.obs["group"] = rng.integers(4, size=large.n_obs).astype(str)
    large.obs["x"] = rng.normal(size=large.n_obs)
    large.obs["sample"] = np.arange(large.n_obs) * 100 // large.n_obs

    def glm(**keywords: Any) -> Cost:
        return measure(partial(scp.pp.fit_nb, large, method="glm", **keywords), patience=3)

    factor = glm(design="~ group")
    own = glm(design="~ group", dispersion="gene")
    yield row("glm, a factor", factor, "the same without a trend", own)
    yield row(
        "glm, a factor and a covariate", glm(design="~ group + x"), "the factor alone", factor
    )
    yield row("glm, a factor in 100 splits", glm(design="~ group", split_by="sample"))


def _crest(frame: Any) -> None:
    import crest

    frame = frame.copy()
    crest.pp.normalize_total(frame)
    crest.pp.log1p(frame)
    crest.pp.highly_variable_genes(frame, n_top_genes=2000)
    crest.tl.pca(frame, n_comps=50)


def recipes() -> Rows:
    """crest-sc gets its own container ready made, as we get an AnnData."""
    import crest

    def recipe(adata: AnnData, **keywords: Any) -> Cost:
        return measure(lambda: scp.pp.recipe(bare(adata), **keywords))

    simulated = scp.datasets.simulate(45_000, 12_000, n_groups=12, depth=2500, rng=0)
    for name, adata in (("45,000 simulated cells", simulated), ("kang × 4", kang_times_four())):
        ours, theirs = recipe(adata), measure(partial(_crest, crest.BioFrame.from_anndata(adata)))
        yield row(f"recipe, {name}", ours, "crest-sc", theirs)
    yield row("the same", ours, "n_jobs=1", recipe(adata, n_jobs=1))
    yield row("the same", ours, "n_jobs=64", recipe(adata, n_jobs=64))
    yield row("the same", ours, "denoise=False", recipe(adata, denoise=False))
    yield row('recipe, flavor="seurat"', recipe(adata, flavor="seurat"), "our default", ours)

    scp.pp.fit_nb(adata)
    select = partial(scp.pp.highly_variable_genes, adata)
    by_variance = "selection by variance", measure(select)
    yield row("selection by deviance", measure(partial(select, statistic="deviance")), *by_variance)
    yield row("check_fit", measure(partial(scp.tl.check_fit, adata)), *by_variance)


def embedding() -> Rows:
    large, scanpy = kang_times_four(), sc.experimental.pp
    scp.pp.recipe(selected := bare(large))
    mask = selected.var["highly_variable"].to_numpy()

    def after_fit(step: Any, **keywords: Any) -> None:
        scp.pp.fit_nb(adata := bare(large))
        step(adata, **keywords)

    def scanpy_pca() -> None:
        scanpy.normalize_pearson_residuals_pca(
            bare(large), mask_var=mask, kwargs_pca={"svd_solver": "covariance_eigh"}
        )

    yield row(
        "selection",
        measure(partial(after_fit, scp.pp.highly_variable_genes)),
        "scanpy",
        measure(lambda: scanpy.highly_variable_genes(bare(large), n_top_genes=2000)),
    )
    ours = measure(partial(after_fit, scp.pp.pca, mask=mask))
    yield row("PCA, 2,000 genes", ours, "scanpy, covariance_eigh", measure(scanpy_pca))
    ours = measure(lambda: scp.pp.recipe(bare(large)))
    theirs = measure(lambda: scanpy.recipe_pearson_residuals(bare(large), n_top_genes=2000))
    yield row("recipe", ours, "scanpy", theirs)
