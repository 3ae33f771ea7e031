"""How far cells lie from a reference, in units of the scatter within its own types.

Denoising hides just what sets a near relative apart, so scores here are exact, and taken from a
residual of 0. A cell of relative depth d and state m then has scores √d G m, plus noise of
covariance G. That is the identity, unless its sample has factors or lacks genes.
"""

from dataclasses import dataclass, replace

import numpy as np

from .._kernels.compilation import Array
from .denoising import Denoiser
from .matching import evenly, nearest

# A state is the mean of many cells, so that stragglers of a missing type do not make it known.
_N_STATES, _CELLS_PER_STATE, _RAREST_TYPE = 100, 80, 3
_CELLS_FOR_SCATTER = 4000


def _states(scores: Array, root_depth: Array, points: Array, seeds: Array) -> Array:
    """Local means at depth 1: at the seeds, and at the components' ends, where rare types lie."""
    rank = min(_RAREST_TYPE, len(points))
    ends = np.argpartition(points, [rank - 1, -rank], axis=0)[[rank - 1, -rank]]
    centres = points[np.union1d(seeds, ends)]
    cells = nearest(points, centres, _CELLS_PER_STATE)
    distance = np.linalg.norm(points[cells] - centres[:, None], axis=2)
    weights = root_depth[cells] * (
        distance <= 2 * distance[:, [rank - 1]]
    )  # Rare types stay apart.
    return np.einsum("sc,sck->sk", weights, scores[cells]) / (weights**2).sum(axis=1)[:, None]


def _deviations(scores: Array, root_depth: Array, states: Array) -> Array:
    """From the nearest state, at each cell's own depth."""
    closeness = scores / root_depth[:, None] @ states.T - (states**2).sum(axis=1) / 2
    return scores - root_depth[:, None] * states[closeness.argmax(axis=1)]


@dataclass(frozen=True)
class KnownStates:
    denoiser: Denoiser
    states: Array
    values: Array  # the eigenvalues of the cells' scatter about their states
    vectors: Array
    usual: float = 1  # the distance of the reference's median cell

    @classmethod
    def of(cls, scores: Array, depths: Array, denoiser: Denoiser) -> "KnownStates":
        root, weight = np.sqrt(denoiser.depth(depths)), np.sqrt(denoiser.signal_share)
        points = denoiser.apply((scores - denoiser.mean).astype(np.float32), depths)
        order = points[:, 0].argsort()
        states = _states(scores, root, points, evenly(order, _N_STATES))
        sample = evenly(order, _CELLS_FOR_SCATTER)
        within = _deviations(scores[sample] * weight, root[sample], states * weight) / weight
        values, vectors = np.linalg.eigh(within.T @ within / len(sample))
        known = cls(denoiser, states, np.maximum(values, 1), vectors)  # Counting alone gives 1.
        own = known.novelty(scores[sample], depths[sample], np.eye(len(weight)))
        return replace(known, usual=max(float(np.median(own)), 1e-6))

    def novelty(self, scores: Array, depths: Array, gram: Array) -> Array:
        """The Mahalanobis distance to the nearest state, over that expected at the cell's depth.

        Components count by their signal, since a PCA inflates the noise of its own cells.
        """
        weight, identity = np.sqrt(self.denoiser.signal_share), np.eye(len(gram))
        scatter = self.vectors * self.values @ self.vectors.T
        root = self.vectors * np.sqrt(self.values) @ self.vectors.T
        # Whitens the scatter, and shrinks the directions that the sample measures poorly.
        metric = np.linalg.solve((scatter - identity) @ gram + identity, root) * weight
        signal, depth = gram @ metric, self.denoiser.depth(depths)
        noise = (metric * signal).sum()
        biology = (signal * (np.outer(weight, weight) * scatter @ signal)).sum()
        left = _deviations(scores @ metric, np.sqrt(depth), self.states @ signal)
        return np.linalg.norm(left, axis=1) / np.sqrt(noise + depth * biology) / self.usual
