"""One pass that collects all that the likelihood of a depth-only model needs of the counts."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ..._blocks.counts import Counts
from ..._blocks.parts import Block, frozen, take
from ..._blocks.passes import Pass
from ..._blocks.summary import Summary
from ..._kernels import counts as kernels
from ..._kernels.compilation import Array
from ..._kernels.counts import DEPTH_NODES, FINE_BINS_PER_OCTAVE, LOWEST_OCTAVE, VALUE_NODES
from ..count_summary import CountHistogram, members
from ..nodes import DepthNodes, chebyshev_rule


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

    def __init__(self, request: Request, tallies: CountHistogram, split: int) -> None:
        self.request, self._split = request, split
        greatest = tallies.greatest_other[split, request.genes]
        least = tallies.least_other[split, request.genes]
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
            for name in ("depth", "squares")[: 1 + request.squares]:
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
            first = np.searchsorted(request.cells, block.rows.start)
            own = slice(first, first + len(cells))
            interval, position = (
                frozen(request.nodes.interval[own]),
                frozen(request.nodes.position[own]),
            )
            for name in sums.keys() & {"depth", "squares"}:
                kernels.add_depth_moments(counts, interval, position, name == "squares", sums[name])

    def finish(self, summary: Summary, tallies: CountHistogram) -> "Statistics":
        request = self.request
        sums = {
            name: summary.pop((name, self._split), shape) for name, shape in self.shapes.items()
        }
        at_nodes = {
            name: (sums[name] @ chebyshev_rule(DEPTH_NODES)[1])
            .transpose(1, 0, 2)
            .reshape(len(request.genes), sums[name].shape[0] * DEPTH_NODES)
            for name in sums.keys() & {"depth", "squares"}
        }
        return Statistics(
            self._distribution(tallies.small[self._split, request.genes], sums["values"]),
            at_nodes.get("depth"),
            at_nodes.get("squares"),
            _median(sums["histogram"]) if "histogram" in sums else np.nan,
        )

    def _distribution(self, small: Array, moments: Array) -> tuple[Array, Array, Array]:
        nodes, to_weights = chebyshev_rule(VALUE_NODES)
        owner = np.repeat(np.arange(len(small)), self._n_octaves)
        octave = np.arange(len(owner)) - self._row_of_octave_zero[owner]
        used = moments[:, 0] > 0
        small_owner, small_index = np.nonzero(small)
        owners = np.concatenate([small_owner, np.repeat(owner[used], VALUE_NODES)])
        values = np.concatenate(
            [small_index + 1, np.outer(2.0 ** octave[used], (nodes + 3) / 2).ravel()]
        )
        weights = np.concatenate(
            [small[small_owner, small_index], (moments[used] @ to_weights).ravel()]
        )
        order = np.argsort(owners, kind="stable")
        starts = np.searchsorted(owners[order], np.arange(len(small) + 1))
        return np.column_stack([starts[:-1], starts[1:]]), values[order], weights[order]


@dataclass(frozen=True)
class Statistics:
    distribution: tuple[Array, Array, Array]  # each gene's range of entries; their values; weights
    counts: Array | None  # genes × nodes: the weights that stand for Σ y f(depth)
    squares: Array | None  # the same for Σ y² f(depth)
    median: float

    def distribution_of(self, rows: Array) -> tuple[Array, Array, Array]:
        ranges, values, weights = self.distribution
        return ranges[rows], values, weights


def _median(histogram: Array) -> float:
    reached = np.cumsum(histogram)
    bins = np.searchsorted(reached, [(reached[-1] + 1) // 2, reached[-1] // 2 + 1])
    octave, step = np.divmod(bins, FINE_BINS_PER_OCTAVE)
    return float(np.mean(2.0 ** (octave + LOWEST_OCTAVE) * (1 + step / FINE_BINS_PER_OCTAVE)))


def _add(split: Array, collectors: list[_Collector], block: Block, summary: Summary) -> None:
    for collector, cells in zip(
        collectors, members(split[block.rows], len(collectors)), strict=True
    ):
        if len(cells):
            collector.add(block, cells, summary)


def collect(counts: Counts, tallies: CountHistogram, requests: list[Request]) -> list[Statistics]:
    """One request, and one result, for each split."""
    collectors = [_Collector(request, tallies, index) for index, request in enumerate(requests)]
    split = np.full(counts.n_cells, -1, np.int32)
    for index, request in enumerate(requests):
        split[request.cells] = index
    size = sum(8 * int(np.prod(shape)) for each in collectors for shape in each.shapes.values())
    summary = counts.run(Pass("Fitting", partial(_add, split, collectors), summary_bytes=size))
    return [collector.finish(summary, tallies) for collector in collectors]
