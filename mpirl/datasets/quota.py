"""Takes episodes until it has exactly so many steps, or so many episodes."""

from mpirl.datasets.episodes import Episodes, joined
from mpirl.datasets.files import MAX_UNPACKED_BYTES
from mpirl.errors import UsageError

MOST_FAILURES = 200  # in a row


class Quota:
    def __init__(self, steps: int | None, episodes: int | None, successes_only: bool) -> None:
        self._wanted_steps, self._wanted_episodes = steps, episodes
        self._successes_only = successes_only
        self._kept: list[Episodes] = []
        self._steps = self._count = self._dropped = self._failures = self._bytes = 0
        self._given_up = ""

    @property
    def is_met(self) -> bool:
        return self._steps == self._wanted_steps or self._count == self._wanted_episodes

    def offer(self, episode: Episodes, *, keep: bool = True) -> bool:
        """Whether it wants more. Without `keep`, it only counts."""
        successes = episode.successes()
        self._bytes += (size := sum(values.nbytes for values in episode.arrays().values()))
        if self._successes_only and successes is None:
            self._given_up = "successes_only needs an environment with is_success in its info"
        elif self._successes_only and not successes:
            self._bytes -= size
            self._dropped, self._failures = self._dropped + 1, self._failures + 1
            if self._failures == MOST_FAILURES:
                self._given_up = f"{MOST_FAILURES} episodes in a row failed"
        elif self._bytes >= MAX_UNPACKED_BYTES:
            self._given_up = f"a dataset holds up to {MAX_UNPACKED_BYTES // 2**30} GiB"
        else:
            if self._wanted_steps:
                episode = episode.first(self._wanted_steps - self._steps)
            self._kept += [episode] * keep
            self._steps, self._count, self._failures = (
                self._steps + len(episode),
                self._count + 1,
                0,
            )
        return not (self.is_met or self._given_up)

    def require_any(self) -> None:
        if not self._count:
            raise UsageError(f"nothing was recorded: {self._given_up or 'no episode was kept'}")

    def episodes(self) -> Episodes:
        return joined(self._kept)

    def summary(self) -> str:
        text = f"{self._steps:,} steps in {self._count:,} episodes"
        text += f", without {self._dropped:,} that failed" * bool(self._dropped)
        return text + f"; that is short, since {self._given_up}" * bool(self._given_up)
