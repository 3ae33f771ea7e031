import os

import matplotlib
import pytest

import scpearson as scp

matplotlib.use("agg")


@pytest.fixture
def adata():
    """Three groups in two batches, with one empty cell and one all-zero gene."""
    from support import example

    return example()


@pytest.fixture
def small_blocks(monkeypatch):
    """So that small matrices take many blocks, and both threads."""
    monkeypatch.setattr(scp.settings, "block_bytes", 6000)


def pytest_configure(config):
    config.addinivalue_line("markers", "posix: needs fork, signals, links or POSIX file semantics")


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs a POSIX system")
