"""One pass that collects all that the likelihood of a depth-only model needs of the counts."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ..._blocks.counts import Counts
from ..._blocks.iteration import Pass, Summary
from ..._blocks.parts import Block, frozen, take
from ..._blocks.resources import map_threads
from ..._kernels import counts as kernels
from ..._kernels.compilation import Array
from ..._kernels.counts import DEPTH_NODES, FINE_BINS_PER_OCTAVE, LOWEST_OCTAVE, VALUE_NODES
from ..._kernels.glm import Distribution
from ..design import members
from ..method import CountHistogram
from ..nodes import DepthNodes, chebyshev_rule, to_weights


@dataclass(frozen=True)
class Request:
    """What to collect in one split."""

    cells: Array  # ascending, without the empty ones
    genes: Array
    nodes: DepthNodes | None  # over `cells`; None to collect only the distribution of counts
    squares: bool = False
    median_of: Array | None = None  # a mask of the genes whose median non-zero count is wanted


class _Collector:
    """Lays out, adds up and finishes the sums of one request."""

    def __init__(self, request: Request, histogram: CountHistogram, split: int) -> None:
        self.request, self._split = request, split
        greatest = histogram.greatest_other[split, request.genes]
        least = histogram.least_other[split, request.genes]
        has_others = greatest > 0
        low, high = (
            np.frexp(np.maximum(np.where(has_others, edge, 1), 2.0**LOWEST_OCTAVE))[1] - 1
            for edge in (least, greatest)
        )
        self._n_octaves = np.where(has_others, high - low + 1, 0)
        self._row_of_octave_zero = np.cumsum(self._n_octaves) - self._n_octaves - low

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        request = self.request
        shapes: dict[str, tuple[int, ...]] = {"values": (self._n_octaves.sum(), VALUE_NODES)}
        if request.nodes is not None:
            for name in ("counts", "squares")[: 1 + request.squares]:
                shapes[name] = len(request.nodes.group), len(request.genes), DEPTH_NODES
        if request.median_of is not None:
            shapes["histogram"] = (kernels.FINE_BINS,)
        return shapes

    def add(self, block: Block, cells: Array, summary: Summary) -> None:
        """Add this split's `cells`, which are numbered within the block."""
        request, counts = self.request, block.parts[0]
        sums = {
            name: summary.sums((name, self._split), shape) for name, shape in self.shapes.items()
        }
        if request.median_of is not None:
            kernels.add_fine_histogram(counts, cells, request.median_of, sums["histogram"])
        if len(cells) < block.n_rows or len(request.genes) < counts.n_columns:
            counts = take(counts, request.genes, cells)
        kernels.add_value_moments(counts, self._row_of_octave_zero, sums["values"])
        if request.nodes is not None:
            start = np.searchsorted(request.cells, block.rows.start)
            own = slice(start, start + len(cells))
            interval = frozen(request.nodes.interval[own])
            position = frozen(request.nodes.position[own])
            for name in sums.keys() & {"counts", "squares"}:
                kernels.add_depth_moments(counts, interval, position, name == "squares", sums[name])

    def finish(self, summary: Summary, histogram: CountHistogram) -> "Statistics":
        request = self.request
        sums = {
            name: summary.pop((name, self._split), shape) for name, shape in self.shapes.items()
        }
        small = histogram.small[self._split, request.genes]
        return Statistics(self._distribution(small, sums.pop("values")), sums)

    def _distribution(self, small: Array, moments: Array) -> Distribution:
        nodes = chebyshev_rule(VALUE_NODES)[0]
        owner = np.repeat(np.arange(len(small)), self._n_octaves)
        octave = np.arange(len(owner)) - self._row_of_octave_zero[owner]
        used = moments[:, 0] > 0
        small_owner, small_index = np.nonzero(small)
        owners = np.concatenate([small_owner, np.repeat(owner[used], VALUE_NODES)])
        values = np.concatenate(
            [small_index + 1, np.outer(2.0 ** octave[used], (nodes + 3) / 2).ravel()]
        )
        weights = np.concatenate(
            [small[small_owner, small_index], to_weights(moments[used]).ravel()]
        )
        order = np.argsort(owners, kind="stable")
        starts = np.searchsorted(owners[order], np.arange(len(small) + 1))
        ranges = np.column_stack([starts[:-1], starts[1:]])
        return Distribution(ranges, values[order], weights[order])


@dataclass(frozen=True)
class Statistics:
    """What one request asked for. Genes are numbered within the request."""

    distribution: Distribution
    sums: dict[str, Array]

    def at_nodes(self, genes: Array | slice = slice(None), name: str = "counts") -> Array:
        """Genes × nodes: the weights that stand for Σ y f(depth), or with "squares" for y²."""
        weights = to_weights(self.sums[name].transpose(1, 0, 2)[genes])
        return weights.reshape(len(weights), -1)

    @property
    def median(self) -> float:
        reached = np.cumsum(self.sums["histogram"])
        bins = np.searchsorted(reached, [(reached[-1] + 1) // 2, reached[-1] // 2 + 1])
        octave, step = np.divmod(bins, FINE_BINS_PER_OCTAVE)
        return float(np.mean(2.0 ** (octave + LOWEST_OCTAVE) * (1 + step / FINE_BINS_PER_OCTAVE)))


def _add(owner: Array, collectors: list[_Collector], block: Block, summary: Summary) -> None:
    for collector, cells in zip(
        collectors, members(owner[block.rows], len(collectors)), strict=True
    ):
        if len(cells):
            collector.add(block, cells, summary)


def collect(
    counts: Counts, histogram: CountHistogram, requests: dict[int, Request]
) -> dict[int, Statistics]:
    """A result for each split that has a request."""
    collectors = [_Collector(request, histogram, split) for split, request in requests.items()]
    owner = np.full(counts.n_cells, -1, np.int32)
    for index, request in enumerate(requests.values()):
        owner[request.cells] = index
    n_bytes = sum(8 * int(np.prod(shape)) for each in collectors for shape in each.shapes.values())
    summary = counts.run(Pass("Fitting", partial(_add, owner, collectors), summary_bytes=n_bytes))
    finished = map_threads(
        lambda each: each.finish(summary, histogram), collectors, counts.n_threads
    )
    return dict(zip(requests, finished, strict=True))
