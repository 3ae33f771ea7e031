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

from .data import FOLDER, bare, in_samples, kang_times_four, real, stacked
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


def first_calls() -> Rows:
    """In new processes with an empty numba cache, after imports and reading pbmc3k."""

    def seconds(*steps: str) -> list[Cost]:
        code = "import anndata, scanpy as sc, scpearson as scp, time\n"
        code += f"a = anndata.read_h5ad({str(FOLDER / 'pbmc3k.h5ad')!r})"
        code += "".join(
            f"\nt = time.perf_counter(); {s}; print(time.perf_counter() - t)" for s in steps
        )
        with TemporaryDirectory() as cache:
            return [
                Cost(float(each)) for each in in_new_process(code, NUMBA_CACHE_DIR=cache).split()
            ]

    ours, seurat, again = seconds(
        *(f"scp.pp.recipe(a, flavor={each!r})" for each in ("recommended", "seurat", "recommended"))
    )
    steps = "normalize_total(a)", "log1p(a)", "highly_variable_genes(a, n_top_genes=2000)", "pca(a)"
    (theirs,) = seconds("; ".join(f"sc.pp.{step}" for step in steps))
    yield row("the first `recipe`", ours, "scanpy's first log1p PCA", theirs)
    yield row('the first `flavor="seurat"` after that', seurat)
    yield row("the second `recipe`", again)


def residuals() -> Rows:
    large = kang_times_four()
    ours = measure(partial(fit_and_layer, large))
    scanpy = measure(
        lambda: sc.experimental.pp.normalize_pearson_residuals(bare(large)), warm=True, repeats=1
    )
    yield row("kang × 4, fit and layer", ours, "scanpy", scanpy)
    yield row("the same", ours, "filling the output", measure(partial(fill_output, large.shape)))

    kang = real("kang_ifnb")
    scp.pp.fit_nb(kang, means_out="mu")
    mu, phi = kang.layers["mu"], np.full(kang.n_vars, 0.01, np.float32)
    ours = measure(lambda: scp.pp.pearson_residuals(kang, mean="mu", phi=phi, rank=1, out=True))
    numpy = measure(lambda: (kang.X.toarray() - mu) / np.sqrt(mu + phi * mu**2))
    yield row("kang_ifnb, supplied float32 means", ours, "NumPy", numpy)
    yield row("the same", ours, "copying the means", measure(mu.copy))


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
        return measure(lambda: scp.pp.recipe(bare(adata), **keywords), patience=4)

    for name, adata in (
        ("40,000 deep cells (pancreas_2tech)", stacked("pancreas_2tech", 40_000)),
        ("500,000 cells of a panel (mop_10x)", stacked("mop_10x", 500_000)),
        ("kang × 4", kang_times_four()),
    ):
        crest_cost = measure(partial(_crest, crest.BioFrame.from_anndata(adata)), repeats=3)
        yield row(f"recipe, {name}", ours := recipe(adata), "crest-sc", crest_cost)
    scanpy = partial(sc.experimental.pp.recipe_pearson_residuals, n_top_genes=2000)
    yield row(
        "the same", ours, "scanpy's Pearson recipe", measure(lambda: scanpy(bare(adata)), warm=True)
    )
    yield row(
        "the same", ours, "`batch`, 60 samples", recipe(in_samples(adata, 60), batch="sample")
    )
    yield row("the same", ours, '`flavor="seurat"`', recipe(adata, flavor="seurat"))

    def fit_and_select() -> None:
        scp.pp.fit_nb(fitted := bare(adata))
        scp.pp.highly_variable_genes(fitted)

    theirs = measure(
        lambda: sc.experimental.pp.highly_variable_genes(bare(adata), n_top_genes=2000), repeats=2
    )
    yield row("fit and selection, kang × 4", measure(fit_and_select), "scanpy", theirs)
