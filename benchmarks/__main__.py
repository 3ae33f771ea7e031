"""Print time, peak memory and the ratio to each peer. Needs Linux, and R for the R peers."""

import argparse
import warnings
from pathlib import Path

import pandas as pd

import scpearson as scp

from . import accuracy, data, denoising, integration, peers, projection, scale, showcase, sweep

SUITES = {
    "residuals": peers.residuals,
    "linear": peers.linear_models,
    "fits": peers.fits,
    "designs": peers.designs,
    "first_calls": peers.first_calls,
    "recipes": peers.recipes,
    "accuracy": accuracy.label_votes,
    "clusters": accuracy.clusters,
    "accuracy_2500": accuracy.votes_on_2500_cells,
    "accuracy_300": accuracy.votes_on_300_cells,
    "denoising": denoising.special_cases,
    "n_signal": denoising.signal_components,
    "integration": integration.studies,
    "integration_by_study": integration.by_study,
    "integration_cases": integration.special_cases,
    "trajectories": denoising.real_trajectories,
    "transfer": projection.label_transfer,
    "ingest": projection.ingest,
    "novelty": projection.novelty,
    "umaps": showcase.umaps,
    "atlas": scale.atlas,
    "samples": scale.samples,
    "million": scale.million,
    "ten_million": scale.ten_million,
    "cluster": scale.cluster,
    "sweep": sweep.functions,
    "containers": sweep.containers,
}
DEFAULT = "residuals", "linear", "fits", "recipes"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=DEFAULT, help=f"of {', '.join(SUITES)}")
    parser.add_argument("--save", action="store_true", help="replace the tables in docs/results")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is called {unknown.pop()!r}")
    if not data.FOLDER.exists():
        parser.error(f"{data.FOLDER} does not exist. docs/contributing.md lists the data.")
    warnings.simplefilter("ignore")
    scp.settings.progress = False
    for name in options.suites:
        table = pd.DataFrame(SUITES[name]()).fillna("")
        text = table.to_markdown(index=False, disable_numparse=True)
        print(f"\n## {name}\n\n{text}", flush=True)
        if options.save:
            (Path(__file__).parents[1] / "docs" / "results" / f"{name}.md").write_text(text + "\n")


if __name__ == "__main__":
    main()
