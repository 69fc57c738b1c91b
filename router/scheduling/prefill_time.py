"""Splits TTFT into time that occupies the engine, and delay that does not.

Delay comes from the network, or from output that the engine holds back. One sample cannot separate
the two, so all time counts as delay until prompts are seen to queue behind each other, or longer
ones to take longer. The opposite error would make late binding leave engines idle.
"""

from typing import Final

from router.scheduling.least_squares import OnlineLeastSquares

# An overlap below this share of a prefill may not have hidden a delay that is still unknown.
_UNKNOWN_DELAY_SHARE: Final = 0.25
# If a smaller share of the delay is visible in the samples, all of their prompts were queued.
_MIN_VISIBLE_DELAY_SHARE: Final = 0.02
# The margin grows by a share of each first token's lateness beyond the noise, and then decays.
_NOISE_FACTOR: Final = 1.05
_MARGIN_GAIN: Final = 0.3
_MARGIN_DECAY: Final = 0.98


class PrefillTimeEstimator:
    def __init__(self) -> None:
        self.seconds_per_token = 0.0
        self._delay = self._margin = 0.0
        self._regression = OnlineLeastSquares()

    @property
    def delay(self) -> float:
        """It includes a margin for a delay that varies, or is too recent to be in the fit."""
        return self._delay + self._margin

    def add_sample(self, tokens: int, seconds: float, overlap: float, overtaken_by: float) -> None:
        """Record a first token that came `seconds` after the previous one, or after its dispatch.

        The prompt was dispatched `overlap` seconds before that, which hides as much of the delay.
        A positive `overtaken_by` says that a prompt dispatched that much later finished first.
        """
        visible = max(1.0 - overlap / max(self.delay, _UNKNOWN_DELAY_SHARE * seconds, 1e-9), 0.0)
        self._regression.add_sample(tokens, visible, seconds)
        per_token = self.seconds_per_token
        lateness = seconds - _NOISE_FACTOR * per_token * tokens - self._delay * visible
        margin = _MARGIN_DECAY * self._margin + _MARGIN_GAIN * lateness if per_token else 0.0
        self._margin = max(margin, 2 * overtaken_by, 0.0)

    def refit(self, decay: float) -> None:
        sums = self._regression
        if sums.u > 0:
            slope, max_slope = sums.compute_slope(), sums.y / sums.u
            is_delay_visible = sums.v > _MIN_VISIBLE_DELAY_SHARE * sums.sample_count
            if slope is None:
                slope = self.seconds_per_token if is_delay_visible else max_slope
            self.seconds_per_token = min(max(slope, 0.0), max_slope)
            if is_delay_visible:
                self._delay = (sums.y - self.seconds_per_token * sums.u) / sums.v
        sums.apply_decay(decay)
