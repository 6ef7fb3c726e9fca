"""Notices a run whose tests never got better than the untrained policy's, and names a cause."""

import math
from collections.abc import Mapping
from dataclasses import fields

from mpirl.engine.stage import Stage
from mpirl.settings import Settings
from mpirl.storage.state import Stateful

_GAIN_IN_SUCCESS = 0.2  # the least that counts as learning
_GAIN_IN_RETURN = 0.1  # likewise, as a share of the untrained policy's return; see `least_gain`
_NO_CAUSE = "no statistic stands out, so its updates may be too few"
_ADVICE = 'see "It does not learn" in the manual'


class LearningRecord(Stateful):
    """What a run has to remember of its log in order to tell, at its end, whether it learned."""

    saved = ("untrained", "best", "training_returns")

    def __init__(self) -> None:
        self.untrained: dict[str, float] = {}  # the first test's scores, and their `spread`
        self.best: dict[str, float] = {}  # the highest of each score in the later tests
        self.training_returns = [math.inf, -math.inf]  # the lowest and highest mean of an epoch

    def add(self, stage: Stage, row: Mapping[str, float], *, is_untrained: bool) -> None:
        """Take in a row of the log, from a stage that trains the run's policy."""
        prefix = stage.job.prefix
        keys = {name: f"{prefix}test/{name}" for name in ("return", "success_rate")}
        scores = {name: row[key] for name, key in keys.items() if key in row}
        if is_untrained:
            self.untrained = scores and scores | {"spread": stage.test_spread}
        else:
            self.best |= {k: max(score, self.best.get(k, score)) for k, score in scores.items()}
        if (mean := row.get(f"{prefix}train/return")) is not None:
            lowest, highest = self.training_returns
            self.training_returns = [min(lowest, mean), max(highest, mean)]

    @property
    def least_gain(self) -> float:
        """The rise of the test return above the untrained policy's that chance does not explain."""
        spread, share = self.untrained["spread"], _GAIN_IN_RETURN * abs(self.untrained["return"])
        # A constant in the rewards makes that share as large as it likes, so the spread caps it.
        return max(spread, min(share, 2 * spread)) if spread else share

    def has_failed(self, settings: Settings, last_return: float) -> bool:
        """Tell whether every test stayed within chance of the untrained policy's scores.

        The best of many tests may be luck. The last is not chosen, so half the gain will do there.
        """
        if not (self.untrained and self.best) or _starts_from_other_run(settings):
            return False
        first, success = self.untrained["return"], self.untrained.get("success_rate", 0.0)
        if success > 1 - _GAIN_IN_SUCCESS:
            return False  # there was nothing to learn
        has_more_success = self.best.get("success_rate", 0.0) > success + _GAIN_IN_SUCCESS
        gain = max(self.best["return"] - first, 2 * (last_return - first))
        return not has_more_success and gain <= self.least_gain

    def verdict(self, stage: Stage, row: Mapping[str, float]) -> str | None:
        """Return a line on why the run did not learn, or None if it did. Collective."""
        last_return = row.get("test/return", -math.inf)
        if not stage.updates or not self.has_failed(stage.job.settings, last_return):
            return None
        first, best = self.untrained["return"], self.best["return"]
        lowest, highest = self.training_returns
        cause = stage.why_not_learning(row)
        if cause is None and lowest == highest == first and not self.untrained["spread"]:
            cause = (
                f"no reward was ever seen that tells episodes apart: all had the return {lowest:g}"
            )
        scores = f"the test return was {first:g} untrained, and {best:g} at best"
        if best > first:
            scores += f", where chance may add {self.least_gain:.3g}"
        why = f"the likeliest cause is that {cause}" if cause else _NO_CAUSE
        return f"it did not learn: {scores}; {why}; {_ADVICE}"


def _starts_from_other_run(settings: Settings) -> bool:
    """Tell whether the policy of a run's first test was trained already."""
    named_runs = [each.name for each in fields(settings) if each.metadata.get("run_of")]
    return any(getattr(settings, name) for name in ("load_path", "init_from", *named_runs))
