"""Find the most variable genes and the principal components of a file of counts, and plot them."""

import argparse
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
import scipy.io
from anndata import AnnData

from . import datasets, io, pl, pp, tl
from ._anndata.entries import expression_features, gene_labels
from ._models import METHODS

_FORMATS = (
    "an .h5ad file, a .zarr store, a 10x .h5 file, or a 10x folder (with matrix.mtx, "
    "features.tsv and barcodes.tsv, gzipped or not)"
)


def _read_10x_h5(path: Path) -> AnnData:
    import scanpy

    return getattr(scanpy, "io", scanpy).read_10x_h5(path, gex_only=False)  # `io` from 1.13 on


def _read_10x_folder(path: Path) -> AnnData:
    """Gzipped or not. Before 1.12, scanpy's reader takes only Cell Ranger's own choice."""
    files = {file.name.removesuffix(".gz"): file for file in sorted(path.iterdir())}
    read_table = partial(pd.read_table, header=None, dtype=str, keep_default_na=False)
    features = read_table(files.get("genes.tsv") or files["features.tsv"])
    var = features.rename(columns={0: "gene_ids", 2: "feature_types"}).filter(regex="_")
    obs = pd.DataFrame(index=list(read_table(files["barcodes.tsv"])[0]))
    counts = scipy.io.mmread(files["matrix.mtx"], spmatrix=False).T.tocsr().astype("float32")
    return AnnData(counts, obs=obs, var=var.set_axis(list(features[1])))


def _read_10x(path: Path) -> AnnData:
    with warnings.catch_warnings():  # Gene symbols repeat in most 10x files.
        warnings.filterwarnings("ignore", "Variable names are not unique")
        adata = _read_10x_folder(path) if path.is_dir() else _read_10x_h5(path)
    adata.var_names_make_unique()
    return adata[:, expression_features(adata)].copy()


def _read(path: Path) -> AnnData:
    if not path.exists():
        raise ValueError(f"There is no file {path}.")
    readers = {".h5ad": anndata.read_h5ad, ".zarr": anndata.read_zarr, ".h5": _read_10x}
    reader = readers.get(path.suffix.lower(), _read_10x if path.is_dir() else None)
    if reader is None:
        raise ValueError(f"Cannot read {path}. The input must be {_FORMATS}.")
    try:
        return reader(path)
    except MemoryError:
        raise
    except Exception as error:  # Each reader fails in its own way on another format.
        raise ValueError(f"Cannot read {path} ({error}). The input must be {_FORMATS}.") from None


def _symbols(adata: AnnData) -> str | None:
    return "feature_name" if "feature_name" in adata.var else None  # as in CELLxGENE files


def _check_new(path: Path | None, option: str) -> None:
    if path and path.exists():
        raise ValueError(f"{path} exists. Choose another name for {option}.")
    if path and not path.parent.is_dir():
        raise ValueError(f"The folder {path.parent} for {option} does not exist. Create it first.")


def _report_residuals(adata: AnnData, options: argparse.Namespace) -> None:
    pp.fit_nb(
        adata, method=options.method, use=options.use, allow_fractional=options.allow_fractional
    )
    pp.pearson_residuals(adata, out=False if options.output else "var.pearson_residuals")
    median = adata.var["pearson_residuals_variance"][expression_features(adata)].median()
    print(f"Median residual variance: {median:.2f} ({options.method} model; noise alone gives 1)")
    if options.output:
        write = io.write if options.output.suffix in (".h5ad", ".zarr") else AnnData.write_h5ad
        write(adata, options.output)
        print(
            f"Wrote {options.output}, with the model and layers['pearson_residuals'], but no PCs."
        )


def _report_recipe(adata: AnnData, options: argparse.Namespace) -> None:
    start = time.perf_counter()
    pp.recipe(adata, use=options.use, allow_fractional=options.allow_fractional)
    seconds = time.perf_counter() - start
    print(
        f"scp.pp.recipe selected {adata.var['highly_variable'].sum():,} genes and computed "
        f"{adata.obsm['X_pca'].shape[1]} components in {seconds:.2f} s (a first run also compiles)"
    )
    record = adata.uns["pca"]
    print(
        f"Components above the noise: {record['n_signal']}{' or more' * record['signal_may_go_on']}"
    )
    ranks = adata.var["highly_variable_rank"].set_axis(gene_labels(adata, _symbols(adata)))
    print("Top genes:", ", ".join(ranks.nsmallest(10).index))


def _save_figure(adata: AnnData, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 4.5), layout="constrained")
    genes, spectrum, cells = figure.subplots(1, 3)
    pl.residual_variance(adata, gene_symbols=_symbols(adata), ax=genes)
    pl.spectrum(adata, ax=spectrum)
    scores = adata.obsm["X_pca"][adata.obs["nb_size_factor"].to_numpy() > 0]
    if scores.shape[1] > 1:
        cells.scatter(scores[:, 0], scores[:, 1], s=6, alpha=0.5, linewidths=0, rasterized=True)
    cells.set(xlabel="PC1", ylabel="PC2", title="Cells")
    cells.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150, format=path.suffix[1:] or "png")
    print(f"Saved a figure to {path}")


def _compile() -> None:
    """Run each kernel once on each usual type of counts, so that numba caches it."""
    small = datasets.simulate(n_cells=1200, n_genes=400, n_groups=2, phi=0.1, depth=100, rng=0)
    small.obs["x"] = np.linspace(0, 1, small.n_obs)
    fits: Any = {"method": "sct_v1"}, {"method": "glm", "design": "~ group + x"}, {}
    for dtype in ("float32", "float64"):  # Whole numbers are read as one of these.
        counts = small.X.astype(dtype)
        wide = counts.copy()
        wide.indices, wide.indptr = counts.indices.astype("int64"), counts.indptr.astype("int64")
        for matrix in (counts, wide, counts.tocsc(), counts.toarray()):
            adata = AnnData(matrix, obs=small.obs.copy())
            for fit in fits:
                pp.fit_nb(adata, **fit)
                pp.pearson_residuals(adata, out=True)
                pp.highly_variable_genes(adata)
                tl.check_fit(adata)
            pp.highly_variable_genes(adata, statistic="deviance")
            pp.corrected_counts(adata)
            pp.recipe(adata)
            pp.recipe(adata, flavor="seurat", regress_out="x")
            pp.recipe(adata, batch=np.arange(adata.n_obs) % 2, integrate=True)
            tl.project(adata.copy(), adata, integrate=False)
            tl.residual_variance(adata, design="~ x", weights="X", residuals_out="lm_residuals")
    print("The kernels are compiled and cached.")


def _run(options: argparse.Namespace) -> None:
    if options.compile:
        with warnings.catch_warnings(action="ignore"):
            return _compile()
    _check_new(options.output, "--output")
    _check_new(options.figure, "--figure")
    if options.file:
        adata = _read(options.file)
    else:
        adata = datasets.simulate(n_cells=3000, n_genes=4000, n_groups=4, phi=0.01, rng=0)
    print(f"{options.file or 'Simulated counts'}: {adata.n_obs:,} cells, {adata.n_vars:,} genes")
    _report_residuals(adata, options)
    _report_recipe(adata, options)
    _save_figure(
        adata, options.figure or Path(tempfile.mkdtemp(prefix="scpearson-"), "summary.png")
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="scpearson", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help=f"{_FORMATS}; simulated if absent")
    parser.add_argument("--use", default="X", help="where the counts are, such as layers.counts")
    parser.add_argument(
        "--method",
        default="analytic",
        choices=METHODS,
        help="the model behind the median residual variance and --output",
    )
    parser.add_argument("--compile", action="store_true", help="only compile ahead, and stop")
    parser.add_argument("--allow-fractional", action="store_true", help="accept estimated counts")
    parser.add_argument(
        "--output", type=Path, help="a new .h5ad or .zarr for the data and the residual layer"
    )
    parser.add_argument(
        "--figure", type=Path, help="a new .png, .pdf or .svg; by default in a temporary folder"
    )
    try:
        _run(parser.parse_args())
    except (KeyError, MemoryError, OSError, TypeError, ValueError) as error:
        message = str(error.args[0] if isinstance(error, KeyError) else error)
        message = message.replace("allow_fractional=True", "--allow-fractional")
        sys.exit("scpearson: " + message.replace("`use=`", "--use").replace("use=", "--use "))


if __name__ == "__main__":
    main()
