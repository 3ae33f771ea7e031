"""`python -m scpearson`: residuals, variance and df of an h5ad file, or of simulated counts."""

import argparse
import sys
import time
from pathlib import Path

import anndata

from . import datasets, pp
from ._models import METHODS


def _summarise(options: argparse.Namespace) -> None:
    if options.output and options.output.exists():
        raise ValueError(f"{options.output} exists. Choose another name for --output.")
    if options.file and not options.file.is_file():
        raise ValueError(f"There is no file {options.file}.")
    if options.file:
        adata = anndata.read_h5ad(options.file)
    else:
        adata = datasets.simulate(n_cells=3000, n_genes=2000, n_groups=4, phi=0.01, rng=0)
    start = time.perf_counter()
    pp.fit_nb(
        adata, method=options.method, use=options.use, allow_fractional=options.allow_fractional
    )
    pp.pearson_residuals(adata, out=False if options.output else "var.pearson_residuals")
    seconds = time.perf_counter() - start
    table = adata.var[["pearson_residuals_variance", "pearson_residuals_df"]]
    table = table.set_axis(["variance", "df"], axis=1)
    print(f"{options.file or 'Simulated counts'}: {adata.n_obs:,} cells, {adata.n_vars:,} genes")
    print(f"Model '{options.method}', in {seconds:.2f} s (a first run also compiles)")
    print(f"Median residual variance: {table['variance'].median():.3f}. The highest:")
    print(table.nlargest(5, "variance").round(2).to_string())
    if options.output:
        adata.write_h5ad(options.output)
        print(f"Wrote {options.output}, with the residuals in layers['pearson_residuals'].")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scpearson", description=__doc__)
    parser.add_argument(
        "file", nargs="?", type=Path, help="an h5ad file; simulated counts if absent"
    )
    parser.add_argument("--use", default="X", help="where the counts are, such as layers.counts")
    parser.add_argument("--method", default="analytic", choices=METHODS)
    parser.add_argument("--allow-fractional", action="store_true", help="accept estimated counts")
    parser.add_argument(
        "--output", type=Path, help="a new h5ad file for the data and the residual layer"
    )
    try:
        _summarise(parser.parse_args())
    except (KeyError, MemoryError, OSError, TypeError, ValueError) as error:
        message = str(error).replace("allow_fractional=True", "--allow-fractional")
        sys.exit("scpearson: " + message.replace("`use=`", "--use").replace("use=", "--use "))


if __name__ == "__main__":
    main()
