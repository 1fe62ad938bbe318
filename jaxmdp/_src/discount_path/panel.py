"""A policy's advantages on one stretch of logits, as polynomials that match them to rounding.

An advantage is rational in γ with no pole inside the unit disc, so in the logit it is analytic on
a strip around the real line, and its Chebyshev series converges geometrically. The roots of a
series are the eigenvalues of a small matrix, which finds them all, however close together.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.polynomial import chebyshev
from scipy.optimize import brentq

from jaxmdp._src.discount_path.advantage_curves import Curves

_DEGREE = 24
_NODES = chebyshev.chebpts2(_DEGREE + 1)
_TO_HEIGHTS = chebyshev.chebvander(_NODES, _DEGREE)
_TO_SERIES = np.linalg.inv(_TO_HEIGHTS)
_ROUNDING = 4e-15
"""Of an advantage, relative to its scale."""
_CLEARLY = 1e-12
_UNDERFLOW, _FAR_FROM_UNDERFLOW = 1e-280, 1e-140


class Switch(NamedTuple):
    """Where some actions first beat the policy's by more than rounding."""

    logit: float
    root: float
    """Just before `logit`, where the first of them drew level."""
    advantages: Float[np.ndarray, "R"]
    """Positive for the actions to switch to, and 0 for the rest."""


class Panel:
    """Each advantage over its scale, as a series in x, which runs from −1 at `start` to 1."""

    def __init__(
        self, curves: Curves, legal: Bool[np.ndarray, "R"], start: float, width: float
    ) -> None:
        self.start, self.width = start, width
        advantages, scales, sensitivities = curves.at(self._logit(_NODES))
        is_visible = legal & (scales.min(axis=0) > _UNDERFLOW)
        self._scales = np.where(is_visible, scales, np.inf)
        self._series = _TO_SERIES @ (advantages / self._scales)
        self._sensitivities = sensitivities / self._scales
        # An advantage that underflows at one end and matters at the other needs a narrower panel.
        self._is_hiding = (legal & ~is_visible & (scales.max(axis=0) > _FAR_FROM_UNDERFLOW)).any()
        self._tails = np.abs(self._series[-3:]).max(axis=0)
        self._noise = _ROUNDING + 2 * self._tails

    @property
    def is_accurate(self) -> bool:
        return bool(self._tails.max() <= _ROUNDING) and not self._is_hiding

    @property
    def could_be_wider(self) -> bool:
        """Whether two thirds of the terms would have done."""
        return bool(np.abs(self._series[2 * _DEGREE // 3 :]).max() <= _ROUNDING)

    def first_switch(self) -> Switch | None:
        if (chebyshev.chebval(-1, self._series) > self._noise).any():
            x, root = -1.0, -1.0
        else:
            rises = map(self._first_rise, self._contenders())
            x, root = min(filter(None, rises), default=(np.inf, np.inf))
        if x > 1:
            return None
        heights = chebyshev.chebval(x, self._series)
        scales = self._scales[np.abs(_NODES - x).argmin()]
        advantages = heights * np.where(heights > self._noise / 2, scales, 0)
        return Switch(self._logit(x), self._logit(root), advantages)

    def ties(self, until: float, tol: float) -> Bool[np.ndarray, "R"]:
        """The actions no worse than the policy's up to `until`, for inputs within `tol`."""
        points = (_NODES + 1) * (until - self.start) / self.width - 1
        # Sensitivities span many orders of magnitude, so they are interpolated geometrically.
        after = np.searchsorted(_NODES, points).clip(1, _DEGREE)
        share = ((points - _NODES[after - 1]) / np.diff(_NODES)[after - 1]).clip(0, 1)[:, None]
        reach = self._sensitivities[after - 1] ** (1 - share) * self._sensitivities[after] ** share
        heights = chebyshev.chebvander(points, _DEGREE) @ self._series
        return (heights >= -(4 * self._noise + tol * reach)).all(axis=0)

    def _contenders(self) -> list[int]:
        """The advantages that may be the first to rise, which spares finding the others' roots."""
        rows = np.flatnonzero(_ceilings(self._series) > self._noise)
        series = self._series[:, rows]
        has_risen = (_TO_HEIGHTS @ series > self._noise[rows] + _CLEARLY).any(axis=1)
        if has_risen.any():
            points = (_NODES + 1) * (_NODES[has_risen.argmax()] + 1) / 2 - 1
            until_then = _TO_SERIES @ chebyshev.chebvander(points, _DEGREE) @ series
            rows = rows[_ceilings(until_then) > -_CLEARLY]
        return rows.tolist()

    def _first_rise(self, row: int) -> tuple[float, float] | None:
        """Where this advantage first rises above its noise, and where it passed 0 on the way."""
        series, noise = self._series[:, row], self._noise[row]
        turns = chebyshev.chebroots(chebyshev.chebder(chebyshev.chebtrim(series, noise / 16)))
        # Between these the series is monotone. Spare points do no harm, so complex roots count.
        points = np.unique(np.r_[-1, turns.real.clip(-1, 1), 1])
        heights = chebyshev.chebval(points, series)
        if heights.max() <= noise:
            return None
        above = (heights > noise).argmax()

        def crossing(level: float) -> float:
            below = np.flatnonzero(heights[:above] <= level)
            if not below.size:
                return -1.0
            bracket = points[below[-1] : below[-1] + 2]
            return brentq(lambda x: chebyshev.chebval(x, series) - level, *bracket, xtol=1e-16)

        return crossing(noise), crossing(0)

    def _logit(self, x: Float[np.ndarray, "*N"] | float) -> Any:
        return self.start + self.width * (x + 1) / 2


def _ceilings(series: Float[np.ndarray, "D R"]) -> Float[np.ndarray, "R"]:
    """No Chebyshev polynomial exceeds 1."""
    return series[0] + np.abs(series[1:]).sum(axis=0)
