"""Names the logged metrics, in mpirl and other libraries, and says whether higher is better."""

import re
from fnmatch import fnmatchcase
from typing import Literal

STEPS = "total/steps"
SECONDS = "total/seconds"
UPDATES = "total/updates"
EPISODES = "train/episode"
TRAIN_RETURN = "train/return"
TRAIN_SUCCESS = "train/success_rate"
# What runs are compared by unless the user names a key, the most telling first.
DEFAULT_SCORES = ("test/success_rate", "test/return", TRAIN_SUCCESS, TRAIN_RETURN)

# For each of mpirl's keys, the columns in which Stable-Baselines3 and baselines log that value.
FOREIGN_NAMES = {
    STEPS: (
        "time/total_timesteps",
        "misc/total_timesteps",
        "total_timesteps",
        "TimestepsSoFar",
        "steps",
    ),
    SECONDS: (
        "time/time_elapsed",
        "misc/time_elapsed",
        "time_elapsed",
        "TimeElapsed",
        "total/duration",
    ),
    "test/return": ("eval/mean_reward", "eval/return", "eval_eprewmean"),
    "test/success_rate": ("eval/success_rate",),
    TRAIN_RETURN: (
        "rollout/ep_rew_mean",
        "rollout/return",
        "eprewmean",
        "mean 100 episode reward",
    ),
    TRAIN_SUCCESS: ("rollout/success_rate", "success rate"),
}
# Counters that rise with every row, so that a value which comes twice shows a restart.
ROW_COUNTERS = (
    "epoch",
    "total/epochs",
    "time/iterations",
    "time/episodes",
    "misc/nupdates",
    "nupdates",
    "episodes",
    "EpisodesSoFar",
)

Direction = Literal["maximize", "minimize"]
# Which way is better, by shell-style patterns of keys. docs/sweeps.md lists them for users.
_DIRECTIONS: dict[Direction, tuple[str, ...]] = {
    "maximize": ("*success_rate", "*/return", "*/return_[0-9]*", "*/recent_return", "eprewmean"),
    "minimize": ("*error", "*loss/*", "trajectory/test/distance", "test/half_width"),
}


def normalized(key: str) -> str:
    """Normalize a logged metric's name for comparisons: lower case, with underscores."""
    return re.sub(r"[ _-]+", "_", key.strip().casefold())


def known_direction(key: str) -> Direction | None:
    """Return whether the metric `key` is to be maximized or minimized, or None if unknown."""
    for direction, patterns in _DIRECTIONS.items():
        if any(fnmatchcase(normalized(key), pattern) for pattern in patterns):
            return direction
    return None


def is_success_rate(key: str) -> bool:
    """Tell whether a key names a success rate, which lies between 0 and 1."""
    return normalized(key).endswith("success_rate")
