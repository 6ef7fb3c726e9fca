"""Plays episodes where they can be seen: in a video, a window or the terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from mpirl.envs.layers import Env, declared_time_limit, time_limit_wrappers
from mpirl.errors import UsageError
from mpirl.logger.formats import require_extra
from mpirl.playback.episodes import DrivenEpisode, Driver
from mpirl.playback.keyboard import Keyboard, keyboard_for
from mpirl.playback.rendering import (
    NO_DISPLAY,
    TEXT,
    check_drawing,
    frame_rate,
    has_display,
    take_frame,
)
from mpirl.playback.video import FrameSink, recording
from mpirl.rollout.episodes import EpisodeCap
from mpirl.rollout.evaluation import trial_length

_CLEAR_TERMINAL = "\x1b[H\x1b[2J"


@dataclass(frozen=True, kw_only=True)
class Show:
    """Plays an environment's episodes into a video, a window or the terminal.

    The fields are the flags of `mpirl play`; None stands for a flag's default.
    """

    env: Env
    name: str
    seed: int
    episodes: int | None
    max_steps: int | None
    fps: float | None
    frame_skip: int
    video: Path | None

    def play(self, driver: Driver) -> None:
        """Play the episodes of a policy or another action source, into `video` or on screen."""
        cap = self._cap_for(driver)
        if self.video is not None:
            check_drawing(self.env)
            with recording(self.video, self._fps) as record:
                self._play_through(driver, cap, lambda: record(take_frame(self.env)))
        elif self.env.render_mode == TEXT and not has_display():
            self._play_through(driver, cap, self._print_frame)
        else:
            self._watch(driver, cap)

    def drive_by_hand(self) -> None:
        """Let a person play on the keyboard, without the environment's time limit.

        A person needs longer than a policy: a Fetch episode would be over in two seconds.
        """
        self._watch(
            keyboard_for(self.env), self._in_place_of_time_limit(self.max_steps or sys.maxsize)
        )

    def _cap_for(self, driver: Driver) -> EpisodeCap:
        if self.max_steps is not None:
            return self._in_place_of_time_limit(self.max_steps)
        cap = EpisodeCap(self.env)
        if declared_time_limit(self.env) is None:  # find out, without drawing, if it is endless
            DrivenEpisode(self.env, self.seed, 0, cap, driver).advance(driver, None)
        return cap

    def _in_place_of_time_limit(self, max_steps: int) -> EpisodeCap:
        for wrapper in time_limit_wrappers(self.env):
            wrapper._max_episode_steps = sys.maxsize
        return EpisodeCap(self.env, max_steps)

    @property
    def _fps(self) -> float:
        return self.fps or frame_rate(self.env)

    def _episodes(
        self, limit: int | None, cap: EpisodeCap, driver: object
    ) -> Iterator[DrivenEpisode]:
        numbers = count() if limit is None else range(limit)
        return (DrivenEpisode(self.env, self.seed, number, cap, driver) for number in numbers)

    def _play_through(self, driver: Driver, cap: EpisodeCap, show: Callable[[], None]) -> None:
        with suppress(KeyboardInterrupt):  # a video keeps what was played
            for episode in self._episodes(self.episodes or trial_length(driver), cap, driver):
                show()
                while not episode.over:
                    episode.advance(driver, self.frame_skip)
                    show()
                print(episode.summary(), flush=True)

    def _print_frame(self) -> None:
        is_watched = sys.stdout.isatty()
        clear = _CLEAR_TERMINAL if is_watched else ""
        print(f"{clear}{self.env.render()}", flush=True)
        if is_watched:
            time.sleep(1 / self._fps)

    def _watch(self, driver: Driver | Keyboard, cap: EpisodeCap) -> None:
        if not has_display():
            raise UsageError(NO_DISPLAY)
        require_extra("pygame", "a window", "video")
        from mpirl.playback.watching import WindowPlayer
        from mpirl.playback.window import Window

        check_drawing(self.env)
        video: AbstractContextManager[FrameSink | None] = (
            nullcontext() if self.video is None else recording(self.video, self._fps)
        )
        with (
            Window(f"mpirl: {self.name}", take_frame(self.env)) as window,
            video as record,
            suppress(KeyboardInterrupt),
        ):
            player = WindowPlayer(window, driver, self._fps, self.frame_skip, record)
            player.play(self._episodes(self.episodes, cap, driver))
