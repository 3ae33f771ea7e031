"""The package as a whole: its layers, its import and its command line."""

import ast
import os
import shutil
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import anndata
import numpy as np
from support import save

import scpearson as scp

SOURCE = Path(scp.__file__).parent
# From the bottom up. Everything else is public, and stands above these.
LAYERS = ["_version", "_settings", "_kernels", "_blocks", "_models", "_analyses", "_anndata"]


def imports(path):
    package = ".".join(path.relative_to(SOURCE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def height(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def test_imports_point_downward():
    for path in SOURCE.rglob("*.py"):
        own = height(path.relative_to(SOURCE).parts[0].removesuffix(".py"))
        for name in imports(path):
            package, *inner = name.split(".")
            if package == "scpearson":
                assert height(inner[0]) <= own, f"{path} imports {name}"
            if package in ("anndata", "scanpy"):
                assert own >= height("_anndata"), f"{path} imports {name}"
                assert not any(part.startswith("_") for part in inner), f"{name} is private"


def python(*arguments, **environment):
    command = sys.executable, *map(str, arguments)
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_import_is_light():
    loaded = set(python("-c", "import scpearson, sys; print(*sys.modules)").stdout.split())
    assert "scpearson" in loaded
    assert not loaded & {"dask", "formulaic", "matplotlib", "numba", "scanpy"}


def test_runs_with_no_writable_cache(tmp_path):
    """A file stands where each cache folder would go. Unlike permissions, that stops root too."""
    copy = shutil.copytree(SOURCE, tmp_path / "scpearson", ignore=lambda *_: ["__pycache__"])
    (blocker := copy / "_kernels" / "__pycache__").touch()
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocker / "cache"))
    code = "import scpearson.__main__ as module; print(module.__file__); module.main()"
    result = python("-c", code, PYTHONPATH=str(tmp_path), **folders)
    assert str(copy) in result.stdout
    assert "Median residual variance" in result.stdout, result.stderr
    assert not list(tmp_path.rglob("*.nbi"))


def test_command_line(adata, tmp_path):
    adata.layers["counts"], adata.X = adata.X, adata.X.log1p()
    source, output = save(adata, tmp_path / "in.h5ad"), tmp_path / "out.h5ad"
    command = "-m", "scpearson", source, "--output", output
    refusal = python(*command)
    assert (refusal.returncode, output.exists()) == (1, False)
    assert "layers.counts" in refusal.stderr
    assert "Traceback" not in refusal.stderr

    assert "240 cells, 120 genes" in python(*command, "--use", "counts").stdout
    scp.pp.fit_nb(adata, use="counts")
    np.testing.assert_array_equal(
        anndata.read_h5ad(output).layers["pearson_residuals"],
        scp.pp.pearson_residuals(adata, out=True).residuals,
    )
    assert "exists" in python(*command, "--use", "counts").stderr
