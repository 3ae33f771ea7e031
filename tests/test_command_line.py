"""`python -m scpearson`."""

import gzip
import subprocess
import sys
import tempfile
from functools import partial

import anndata
import h5py
import numpy as np
import pytest
import scipy.io
from support import save

import scpearson as scp
from scpearson.__main__ import main


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run in an empty working folder, and return what was printed."""
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["scpearson", *map(str, arguments)])
        main()
        return capsys.readouterr().out

    return run


def symbols(adata):
    """As in real 10x files, one repeats."""
    return [*adata.var_names[:5], adata.var_names[4], *adata.var_names[6:]]


def save_10x_h5(adata, path, kind="Gene Expression"):
    counts = adata.X.astype(np.int32)
    texts = {
        "barcodes": adata.obs_names,
        "features/id": adata.var_names,
        "features/name": symbols(adata),
        "features/feature_type": [kind] * adata.n_vars,
        "features/genome": ["GRCh38"] * adata.n_vars,
    }
    with h5py.File(path, "w") as file:
        for name in ("data", "indices", "indptr"):
            file[f"matrix/{name}"] = getattr(counts, name)
        file["matrix/shape"] = adata.shape[::-1]
        for name, values in texts.items():
            file[f"matrix/{name}"] = np.array(list(values), "S")
    return path


def save_10x_folder(adata, path, kind="Gene Expression", suffix=".gz"):
    path.mkdir()
    opener = gzip.open if suffix else open
    with opener(path / f"matrix.mtx{suffix}", "wb") as file:
        scipy.io.mmwrite(file, adata.X.T.astype(np.int32))
    with opener(path / f"barcodes.tsv{suffix}", "wt") as file:
        file.writelines(f"{name}\n" for name in adata.obs_names)
    with opener(path / f"features.tsv{suffix}", "wt") as file:
        pairs = zip(adata.var_names, symbols(adata), strict=True)
        file.writelines(f"{name}\t{symbol}\t{kind}\n" for name, symbol in pairs)
    return path


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(
    ("name", "writer"),
    [
        ("in.h5ad", save),
        ("in.zarr", save),
        ("in.h5", save_10x_h5),
        ("filtered", save_10x_folder),
        ("starsolo", partial(save_10x_folder, suffix="")),
        ("peaks.h5", partial(save_10x_h5, kind="Peaks")),
        ("no type", partial(save_10x_folder, kind="NA")),
    ],
)
def test_every_format_gives_the_top_genes(adata, tmp_path, run, name, writer):
    printed = run(writer(adata, tmp_path / name))
    scp.pp.recipe(adata)
    assert "240 cells, 120 genes" in printed
    assert ", ".join(adata.var["highly_variable_rank"].sort_values().index[:10]) in printed


@pytest.mark.parametrize("name", ["counts.csv", "text.h5ad", "text.h5", "folder"])
def test_other_input_gets_the_formats(tmp_path, run, name):
    path = tmp_path / name
    path.mkdir() if name == "folder" else path.write_text("gene,cell\n")
    with pytest.raises(SystemExit, match=r"Cannot read .*\.h5ad .*\.zarr .*10x \.h5 .*10x folder"):
        run(path)


def test_demo_saves_a_figure_outside_the_working_folder(tmp_path, run):
    printed = run()
    (figure,) = (tmp_path / "temporary").glob("*/*.png")
    assert f"Saved a figure to {figure}" in printed
    assert figure.read_bytes().startswith(b"\x89PNG")
    assert not list((tmp_path / "work").iterdir())


@pytest.mark.parametrize("option", ["--output", "--figure"])
def test_no_file_is_overwritten(tmp_path, run, option):
    (mine := tmp_path / "mine").write_text("mine")
    with pytest.raises(SystemExit, match=f"exists. Choose another name for {option}"):
        run(option, mine)
    assert mine.read_text() == "mine"


def test_options_reach_the_residual_layer(adata, tmp_path, run):
    adata.layers["counts"], adata.X = adata.X * 1.5, None
    source = save(adata, tmp_path / "in.h5ad")
    options = "--use", "counts", "--method", "glm", "--output", "out.h5ad", "--figure", "out.pdf"
    with pytest.raises(SystemExit, match="--allow-fractional"):
        run(source, *options)
    run(source, *options, "--allow-fractional")
    scp.pp.fit_nb(adata, use="counts", method="glm", allow_fractional=True)
    np.testing.assert_array_equal(
        anndata.read_h5ad("out.h5ad").layers["pearson_residuals"],
        scp.pp.pearson_residuals(adata, out=True).residuals,
    )
    assert (tmp_path / "work" / "out.pdf").read_bytes().startswith(b"%PDF")


def test_a_refusal_is_a_message_and_writes_nothing(adata, tmp_path):
    adata.layers["counts"], adata.X = adata.X, adata.X.log1p()
    source, output = save(adata, tmp_path / "in.h5ad"), tmp_path / "out.h5ad"
    command = sys.executable, "-m", "scpearson", source, "--output", output
    refusal = subprocess.run(command, capture_output=True, text=True)
    assert (refusal.returncode, output.exists()) == (1, False)
    assert "--use 'layers.counts'" in refusal.stderr
    assert "Traceback" not in refusal.stderr


def test_compiling_ahead_leaves_nothing_to_compile():
    code = """
import sys, scpearson as scp, scpearson.__main__ as command
from numba.core import event
sys.argv[1:] = ["--compile"]
command.main()
adata = scp.datasets.simulate(2000, 3000, n_groups=4, rng=1)
with event.install_recorder("numba:compiler_lock") as recorder:
    scp.pp.recipe(adata, flavor="seurat")
    scp.pp.recipe(adata)
    scp.pp.pearson_residuals(adata)
    scp.tl.check_fit(adata)
print(len(recorder.buffer))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.split()[-1:] == ["0"], result.stderr
