"""Paired confidence intervals, which training and evaluation share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

# A smaller standard error is a rounding error.
MIN_STANDARD_ERROR = 1e-7


@dataclass(frozen=True)
class PairedDifference:
    """A mean paired difference and its 95% confidence interval.

    The bounds are None if there is one video or no variance between videos, since a width of zero implies certainty.
    """

    mean: float
    low: float | None
    high: float | None


def compute_paired_difference(differences: Sequence[float], clusters: Sequence[str]) -> PairedDifference:
    """Return the mean and its interval. Errors are clustered by video, whose questions are not independent."""
    values = np.asarray(differences, dtype=float)
    mean = float(values.mean())
    residual_sums = np.bincount(np.unique(clusters, return_inverse=True)[1], values - mean)
    cluster_count = len(residual_sums)
    if cluster_count < 2:
        return PairedDifference(mean, None, None)
    standard_error = np.sqrt(cluster_count / (cluster_count - 1) * np.square(residual_sums).sum()) / len(values)
    if standard_error < MIN_STANDARD_ERROR:
        return PairedDifference(mean, None, None)
    margin = float(stdtrit(cluster_count - 1, 0.975) * standard_error)
    return PairedDifference(mean, mean - margin, mean + margin)
