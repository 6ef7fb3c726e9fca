"""Plays episodes where they can be seen: in a video, a window or the terminal."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from mpirl.envs.making import Env, time_limit
from mpirl.errors import UsageError
from mpirl.logger.formats import require_extra
from mpirl.playback.episodes import Driver, Episode
from mpirl.playback.keyboard import Keyboard, keyboard_for
from mpirl.playback.rendering import (
    NO_DISPLAY,
    TEXT,
    check_drawing,
    frame_rate,
    has_display,
    take_frame,
)
from mpirl.playback.video import Recorder, recording
from mpirl.rollout.evaluation import trial_length

_UNLIMITED_STEPS = 1000  # as in a test episode without a time limit
_CLEAR_TERMINAL = "\x1b[H\x1b[2J"


@dataclass(frozen=True, kw_only=True)
class Show:
    """The fields are the flags of `mpirl play`; None stands for a flag's default."""

    env: Env
    name: str
    seed: int
    episodes: int | None
    max_steps: int | None
    fps: float | None
    frame_skip: int
    video: Path | None

    def play(self, driver: Driver) -> None:
        max_steps = self.max_steps or time_limit(self.env) or _UNLIMITED_STEPS
        if self.video is not None:
            check_drawing(self.env)
            with recording(self.video, self._fps) as record:
                self._play_through(driver, max_steps, lambda: record(take_frame(self.env)))
        elif self.env.render_mode == TEXT and not has_display():
            self._play_through(driver, max_steps, self._print_frame)
        else:
            self._watch(driver, max_steps)

    def drive_by_hand(self) -> None:
        """A person needs longer than a policy: a Fetch episode is over in two seconds."""
        self._watch(keyboard_for(self.env), self.max_steps or math.inf)

    @property
    def _fps(self) -> float:
        return self.fps or frame_rate(self.env)

    def _episodes(self, most: int | None, max_steps: float, driver: object) -> Iterator[Episode]:
        numbers = count() if most is None else range(most)
        return (Episode(self.env, self.seed, number, max_steps, driver) for number in numbers)

    def _play_through(self, driver: Driver, max_steps: float, show: Callable[[], None]) -> None:
        with suppress(KeyboardInterrupt):  # a video keeps what was played
            for episode in self._episodes(self.episodes or trial_length(driver), max_steps, driver):
                show()
                while not episode.over:
                    episode.advance(driver, self.frame_skip)
                    show()
                print(episode.summary(), flush=True)

    def _print_frame(self) -> None:
        is_watched = sys.stdout.isatty()
        print(f"{_CLEAR_TERMINAL * is_watched}{self.env.render()}", flush=True)
        time.sleep(is_watched / self._fps)

    def _watch(self, driver: Driver | Keyboard, max_steps: float) -> None:
        if not has_display():
            raise UsageError(NO_DISPLAY)
        require_extra("pygame", "a window", "video")
        from mpirl.playback.watching import Watching
        from mpirl.playback.window import Window

        check_drawing(self.env)
        video: AbstractContextManager[Recorder | None] = (
            nullcontext() if self.video is None else recording(self.video, self._fps)
        )
        with (
            Window(f"mpirl: {self.name}", take_frame(self.env)) as window,
            video as record,
            suppress(KeyboardInterrupt),
        ):
            watching = Watching(window, driver, self._fps, self.frame_skip, record)
            watching.play(self._episodes(self.episodes, max_steps, driver))
