"""Install scpearson in an environment beside this file, then run its demo or its tests.

python run.py demo [h5ad, zarr, 10x .h5 or 10x folder] [--use layers.counts] [--help]
python run.py test [options for pytest]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
PYTHON = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin") / "python"


def install(extras: str) -> None:
    """Only after pyproject.toml has changed, so that later runs need no network."""
    stamp, project = ENVIRONMENT / f"installed{extras}", (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == project:
        return
    print(f"Installing into {ENVIRONMENT.name}. This takes a minute or two, once.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True)
    if subprocess.call([PYTHON, "-m", "pip", "install", "-q", "-e", f".{extras}"], cwd=ROOT):
        sys.exit("The installation failed. pip's message is above.")
    stamp.write_bytes(project)


def main(command: str = "", *options: str) -> int:
    if command == "demo":
        install("")
        return subprocess.call([PYTHON, "-m", "scpearson", *options])
    if command == "test":
        install("[test]")
        return subprocess.call([PYTHON, "-m", "pytest", "-q", "-n", "2", *options], cwd=ROOT)
    sys.exit(__doc__)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
