"""The examples of the README and the docs run, each page from top to bottom."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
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


def test_every_function_is_listed():
    listed = re.findall(r"(\w+\.\w+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.M)
    for module in ("pp", "tl", "pl", "get", "io", "datasets"):
        assert {f"{module}.{name}" for name in getattr(scp, module).__all__} <= set(listed)
