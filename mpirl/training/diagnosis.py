"""Notices a run whose tests never got better than the untrained policy's, and names a cause."""

import math
from collections.abc import Mapping
from dataclasses import fields

from mpirl.engine.stage import Stage
from mpirl.settings import Settings
from mpirl.storage.state import Stateful

_GAIN_IN_SUCCESS = 0.2  # the least that counts as learning
_GAIN_IN_RETURN = 0.1  # likewise, as a share of the untrained policy's return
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

    def has_failed(self, settings: Settings) -> bool:
        """Tell whether every test stayed within chance of the untrained policy's scores."""
        if not (self.untrained and self.best) or _starts_from_other_run(settings):
            return False
        first, success = self.untrained["return"], self.untrained.get("success_rate", 0.0)
        if success > 1 - _GAIN_IN_SUCCESS:
            return False  # there was nothing to learn
        chance = max(self.untrained["spread"], _GAIN_IN_RETURN * abs(first))
        has_more_success = self.best.get("success_rate", 0.0) > success + _GAIN_IN_SUCCESS
        return not has_more_success and self.best["return"] <= first + chance

    def verdict(self, stage: Stage, row: Mapping[str, float]) -> str | None:
        """Return a line on why the run did not learn, or None if it did. Collective."""
        if not stage.updates or not self.has_failed(stage.job.settings):
            return None
        lowest, highest = self.training_returns
        cause = stage.why_not_learning(row)
        is_flat = lowest == highest == self.untrained["return"] and not self.untrained["spread"]
        if cause is None and is_flat:
            cause = (
                f"no reward was ever seen that tells episodes apart: all had the return {lowest:g}"
            )
        cause = cause or f"no statistic stands out, so {stage.updates:,} updates may be too few"
        return (
            f"it did not learn: the test return was {self.untrained['return']:.4g} untrained, and "
            f"{self.best['return']:.4g} at best; the likeliest cause is that {cause}; {_ADVICE}"
        )


def _starts_from_other_run(settings: Settings) -> bool:
    """Tell whether the policy of a run's first test was trained already."""
    named_runs = [each.name for each in fields(settings) if each.metadata.get("run_of")]
    return any(getattr(settings, name) for name in ("load_path", "init_from", *named_runs))
