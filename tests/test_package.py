"""The package as a whole: its layers, its import and its compiled code."""

import ast
import os
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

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


def test_no_module_cycle():
    """Imports within functions count too."""
    paths = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in SOURCE.rglob("*.py")
    }
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)}
        for module, path in paths.items()
    }
    assert "scpearson._blocks.cluster" in graph["scpearson._blocks.passes"]
    TopologicalSorter(graph).prepare()  # Its CycleError names the modules.


def test_no_internals_of_other_packages():
    for path in SOURCE.rglob("*.py"):
        for name in imports(path):
            assert not name.startswith(("numba.cpython", "dask.task_spec")), path
            assert name.startswith("scpearson") or "._" not in name, f"{path} imports {name}"


def python(*arguments, **environment):
    command = sys.executable, *map(str, arguments)
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_import_is_light():
    loaded = set(python("-c", "import scpearson, sys; print(*sys.modules)").stdout.split())
    assert "scpearson" in loaded
    assert not loaded & {"dask", "formulaic", "matplotlib", "numba", "scanpy"}


ONE_KERNEL = """
import numpy as np
from scpearson._blocks import parts
rows = parts.as_sparse(np.array([[0.0, 2, 3]]))
print(parts.__file__, parts.as_dense(rows)[0, 1:].astype(int).tolist())
"""


def test_runs_with_no_writable_cache(tmp_path):
    """A file stands where each cache folder would go. Unlike permissions, that stops root too."""
    copy = shutil.copytree(SOURCE, tmp_path / "scpearson", ignore=lambda *_: ["__pycache__"])
    (blocker := copy / "_kernels" / "__pycache__").touch()
    folders = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocker / "cache"))
    result = python("-c", ONE_KERNEL, PYTHONPATH=str(tmp_path), **folders)
    assert str(copy) in result.stdout
    assert "[2, 3]" in result.stdout, result.stderr
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.parametrize("damage", ["*.nbi", "*.nbc", "folders"])
def test_runs_with_a_bad_cache(tmp_path, damage):
    python("-c", ONE_KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
    paths = list(tmp_path.rglob("*.nbi" if damage == "folders" else damage))
    assert len(paths) >= 2
    for path in paths:
        if damage == "folders":  # These can be neither read, replaced nor unlinked.
            path.unlink()
            path.mkdir()
        else:
            path.write_bytes(path.read_bytes()[:40])
    result = python("-c", ONE_KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
    assert "[2, 3]" in result.stdout, result.stderr
    assert all(path.is_dir() or path.stat().st_size > 40 for path in paths)


def test_runs_without_compiling():
    code = """
import scpearson as scp
adata = scp.datasets.simulate(60, 30, n_groups=2, rng=0)
adata.X = adata.X.toarray()
scp.pp.recipe(adata, n_top_genes=20, n_comps=2)
print(*adata.uns["pca"]["variance"])
"""
    results = [python("-c", code, NUMBA_DISABLE_JIT=each) for each in "01"]
    compiled, interpreted = (list(map(float, each.stdout.split())) for each in results)
    assert len(interpreted) == 2, results[1].stderr
    assert interpreted == pytest.approx(compiled, rel=1e-4)


def test_an_upgrade_of_one_file_replaces_the_kernels_that_call_it(tmp_path):
    copy = shutil.copytree(SOURCE, tmp_path / "scpearson", ignore=lambda *_: ["__pycache__"])
    code = """
import numpy as np
from scpearson._kernels.residuals import to_means
to_means(eta := np.zeros(1))
print(eta[0], len(to_means.stats.cache_hits))
"""
    environment = {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    printed = [python("-c", code, **environment).stdout.split() for _ in range(2)]
    assert printed == [["1.0", "0"], ["1.0", "1"]]
    source = copy / "_kernels" / "elementary.py"
    text = source.read_text("utf-8").replace("return high if value > high else value", "return 1.0")
    source.write_text(text, "utf-8")
    assert float(python("-c", code, **environment).stdout.split()[0]) == pytest.approx(2.718281828)
