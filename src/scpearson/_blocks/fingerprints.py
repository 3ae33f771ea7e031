"""What lets a lazy layer notice that its input has changed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._kernels.compilation import Array
from .._kernels.products import add_product
from .matrices import Matrix
from .parts import Block, as_sparse, frozen
from .passes import lazy_rows
from .summary import Summary


def _fingerprints(block: Block) -> Array:
    """A number for each row of each part, which changes when a value changes or moves."""
    prints = np.zeros((len(block.parts), block.n_rows, 1))
    for part, own in zip(map(as_sparse, block.parts), prints, strict=True):
        if not (finite := np.isfinite(part.data)).all():
            part = part._replace(data=frozen(np.where(finite, part.data, -np.pi)))
        weights = np.random.default_rng(0).integers(1, 2**20, (part.n_columns, 1))
        add_product(part, weights.astype(float), own)
    return prints[..., 0].T


def add_fingerprints(block: Block, summary: Summary) -> None:
    summary.rows("fingerprints", block.rows, (len(block.parts),))[:] = _fingerprints(block)


def _if_unchanged(
    make: Callable[[Block], Any], places: list[str], prints: Array, block: Block
) -> Any:
    same = np.isclose(_fingerprints(block), prints[block.rows], rtol=1e-13, atol=0).all(axis=0)
    if not same.all():
        raise ValueError(
            f"The values in {places[same.argmin()]} have changed since this lazy layer was made. "
            "Fit the model and make the layer again."
        )
    return make(block)


def guarded_rows(
    make: Callable[[Block], Any], matrices: Sequence[Matrix], meta: Any, seen: Summary
) -> Any:
    """As `lazy_rows`, but it raises unless the matrices are as `add_fingerprints` has `seen`."""
    places = [matrix.place for matrix in matrices]
    return lazy_rows(partial(_if_unchanged, make, places, seen["fingerprints"]), matrices, meta)
