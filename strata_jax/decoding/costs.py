"""What rows and guesses cost on this machine, learnt from the windows that run. It has no clock of its own."""

import enum
import math

import numpy as np

# The time of each further row, as a share of a one-row window: at first, and its least and most.
_ROW_PRIOR = 0.35
_ROW_LIMITS = 0.02, 1.0
_LEARNING_RATE = 0.25
_STALE = 16  # windows, after which the time of a single row was for a shorter context

_LEAST_WASTE = 0.02  # of a lost guess, in plain windows: it takes the loop a little time
# Standard deviations of the logarithm of a time, so 0.03 is about 3%.
_DOUBT = 0.0, 0.3, 0.7  # of each pace at first, beside that of the machine's speed
_UNKNOWN = 2.0  # of that speed, at first and after other work
_COMMON_DRIFT = 0.03  # of all paces in one window, with the context and the machine's other work
_DRIFT = 0.003  # of each
_NOISE = 0.12  # of one observation

_SIGMAS = 2  # what is further off is an outlier, and what is nearer is in doubt
_FRESH_OVER_PLAIN = np.array([-1, 1, 0])  # takes the logarithm of that ratio from those of the paces
_TRIAL_EVERY = 8  # windows, while it is in doubt whether to guess


class WindowKind(enum.IntEnum):
    """How a window of a sequence that has the stages to itself comes after the one before."""

    PLAIN = 0  # no guess was involved
    FRESH = 1  # it started only once that one was judged, and has a guess behind it
    HELD = 2  # it was a guess, and a new one has taken its place


class Costs:
    """On separate devices a lost guess is nearly free. On shared cores it slows the window before it.

    A Kalman filter tells which. It follows the time between windows at each pace, while all of them drift.
    """

    def __init__(self, depth: int) -> None:
        self.per_row = _ROW_PRIOR
        self._single_s = math.nan  # the time of a one-row window
        self._single_age = 0  # windows since one was timed
        self._depth = depth
        self._log_times = np.log([1, 1, 1 / depth])  # as on equal, separate devices
        self._covariance = np.diag(np.square(_DOUBT)) + _UNKNOWN**2
        self._trial = 0.0  # the least chance while a trial lasts
        self._since_trial = depth  # windows since it began

    def window(self, rows: float) -> float:
        """In one-row windows."""
        return 1 + (rows - 1) * self.per_row

    def observe_rows(self, rows: int, seconds: float) -> None:
        """The time for which a window kept the stages busy."""
        self._single_age += 1
        if rows == 1:
            before = seconds if math.isnan(self._single_s) else self._single_s
            self._single_s = before + _LEARNING_RATE * (seconds - before)
            self._single_age = 0
        elif self._single_age < _STALE and self._single_s > 0:
            least, most = _ROW_LIMITS
            per_row = min(max((seconds / self._single_s - 1) / (rows - 1), least), most)
            self.per_row += _LEARNING_RATE * (per_row - self.per_row)

    def interrupt(self) -> None:
        """Other work has come between two windows, so the next may be for another context. It ends a trial."""
        self._since_trial = max(self._since_trial, self._depth)
        if self._covariance.min() < _UNKNOWN:
            self._covariance += _UNKNOWN**2

    def observe_pace(self, rows: int, seconds: float, pace: WindowKind | None) -> None:
        """The time since the window before. A change of pace has none, and says nothing."""
        self._since_trial += 1
        self._covariance += _COMMON_DRIFT**2 + _DRIFT**2 * np.eye(len(WindowKind))
        if pace is None or not seconds > 0:
            return
        spread = self._covariance[pace].copy()
        variance = spread[pace] + _NOISE**2
        error = math.log(seconds / self.window(rows)) - self._log_times[pace]
        most = _SIGMAS * math.sqrt(variance)
        self._log_times += spread / variance * min(max(error, -most), most)
        self._covariance -= np.outer(spread, spread) / variance

    def least_chance(self, hope: float) -> float:
        """The chance of holding from which a guess pays, for one that may have the chance `hope`.

        While the answer is in doubt, there is now and then a trial of the way that is known less well.
        """
        if self._since_trial < self._depth:
            return self._trial
        _, fresh, held = np.exp(self._log_times - self._log_times[WindowKind.PLAIN])
        # A guess gets the benefit of the doubt, since only guessing shows what it costs.
        doubt = math.sqrt(_FRESH_OVER_PLAIN @ self._covariance @ _FRESH_OVER_PLAIN)
        wasted = max(fresh * math.exp(-min(doubt, _NOISE)) - 1, _LEAST_WASTE)
        least = wasted / (wasted + 1 - held) if held < 1 else math.inf
        if self._since_trial < _TRIAL_EVERY:
            return least
        by_pace = np.array([0, (1 - hope) * fresh, hope * held])
        guessing = by_pace.sum()  # the time that a window then takes, in plain windows
        slope = by_pace - [guessing, 0, 0]  # of that, against the logarithm of each pace
        is_clear = (guessing - 1) ** 2 > _SIGMAS**2 * slope @ self._covariance @ slope
        if is_clear:
            return least
        plain_is_less_known = self._covariance.diagonal() @ [1, hope - 1, -hope] > 0
        self._trial = math.inf if plain_is_less_known else 0
        self._since_trial = 0
        return self._trial
