"""ε for a series of subsampled Gaussian mechanisms, by Opacus's Rényi accountant."""

import math
import warnings
from collections.abc import Iterable
from functools import lru_cache
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from fedunlearn.core.errors import QueryDeclinedError

MIN_NOISE_MULTIPLIER, MAX_NOISE_MULTIPLIER = 0.2, 1e5


class GaussianEvent(NamedTuple):
    """Steps of a subsampled Gaussian mechanism, in the order of an Opacus `history` entry."""

    noise_multiplier: float
    sample_rate: float
    steps: int


def require_opacus() -> None:
    """Raise QueryDeclinedError unless Opacus is installed."""
    if find_spec("opacus") is None:
        raise QueryDeclinedError(
            "Differential privacy needs Opacus: pip install 'fedunlearn[privacy]'",
            code="missing-dependency",
        )


def compute_epsilon(events: Iterable[GaussianEvent], delta: float) -> float:
    """Return the ε at `delta` of the composition of `events`."""
    from opacus.accountants import RDPAccountant  # an extra, and slow to import
    from opacus.accountants.analysis.rdp import get_privacy_spent

    rdp_values = [
        event.steps * _compute_step_rdp(event.noise_multiplier, event.sample_rate)
        for event in events
    ]
    if not rdp_values:
        return 0.0
    with warnings.catch_warnings(action="ignore"):  # that another order might be tighter
        epsilon, _ = get_privacy_spent(
            orders=RDPAccountant.DEFAULT_ALPHAS, rdp=sum(rdp_values), delta=delta
        )
    return max(float(epsilon), 0.0)


@lru_cache(maxsize=1024)
def _compute_step_rdp(noise_multiplier: float, sample_rate: float) -> np.ndarray:
    from opacus.accountants import RDPAccountant
    from opacus.accountants.analysis.rdp import compute_rdp

    orders = RDPAccountant.DEFAULT_ALPHAS
    rdp = compute_rdp(q=sample_rate, noise_multiplier=noise_multiplier, steps=1, orders=orders)
    return np.asarray(rdp)


def get_noise_multiplier(
    target_epsilon: float, delta: float, sample_rate: float, steps: int, prior_event: GaussianEvent
) -> float:
    """Return the smallest multiplier, to 0.1%, at which `steps` stay within `target_epsilon`.

    The steps are composed with `prior_event`.
    """
    from scipy.optimize import brentq

    def compute_log_excess(log_multiplier: float) -> float:
        events = [prior_event, GaussianEvent(math.exp(log_multiplier), sample_rate, steps)]
        return math.log(max(compute_epsilon(events, delta), 1e-9) / target_epsilon)

    # Opacus is slow for extreme multipliers, so the bracket grows from an estimate.
    low = high = math.log(max(1.0, 4 * sample_rate * math.sqrt(steps) / target_epsilon))
    while compute_log_excess(high) > 0:
        if (high := high + 1) > math.log(MAX_NOISE_MULTIPLIER):
            raise QueryDeclinedError(
                f"No noise multiplier reaches privacy.epsilon={target_epsilon:g} at"
                f" privacy.delta={delta:g}. Raise one of them.",
                code="epsilon-unreachable",
            )
    while compute_log_excess(low) <= 0:
        if (low := low - 0.5) < math.log(MIN_NOISE_MULTIPLIER):
            return math.exp(low + 0.5)
    return math.exp(brentq(compute_log_excess, low, high, xtol=4e-4) + 5e-4)


def compute_group_privacy(epsilon: float, delta: float, group_size: int) -> tuple[float, float]:
    """Return the (ε, δ) of `group_size` rows, from that of one. A δ of 1 proves nothing."""
    group_epsilon = group_size * epsilon
    if group_epsilon > 500:
        return group_epsilon, 1.0
    delta_factor = math.expm1(group_epsilon) / math.expm1(epsilon) if epsilon else group_size
    return group_epsilon, min(1.0, delta * delta_factor)
