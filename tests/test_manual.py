"""The examples of the README and the docs run, each page from top to bottom."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import scanpy as sc
from support import example, save

import scpearson as scp

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (code := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.filterwarnings("ignore::UserWarning:(?!scpearson|manual)")
@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts = example()
    save(counts[counts.obs["area"] > 0].copy(), tmp_path / "counts.h5ad")
    names = {"__name__": "manual"}
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), names)
    plt.close("all")
    assert {"nb", "lm"} & set(names["adata"].uns)


@pytest.mark.filterwarnings("ignore")
def test_the_page_on_scanpy_runs_under_its_2_0_preset(tmp_path, monkeypatch):
    if not hasattr(getattr(getattr(sc, "Preset", None), "ScanpyV1", None), "pca"):
        pytest.skip("this scanpy has no presets")
    with sc.settings.override(preset=sc.Preset.ScanpyV2Preview):
        test_examples_run("with-scanpy.md", tmp_path, monkeypatch)


def test_every_function_is_listed():
    listed = re.findall(r"(\w+\.\w+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.M)
    for module in ("pp", "tl", "pl", "get", "io", "datasets"):
        assert {f"{module}.{name}" for name in getattr(scp, module).__all__} <= set(listed)
