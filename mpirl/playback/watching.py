"""Plays episodes in a window in real time, where a person can pause, step, restart or act."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mpirl.mpi import signals
from mpirl.playback.episodes import DrivenEpisode, Driver
from mpirl.playback.keyboard import PAUSE, QUIT, RESTART, STEP, Keyboard
from mpirl.playback.rendering import take_frame
from mpirl.playback.video import FrameSink
from mpirl.playback.window import Window

_CONTROLS = [(PAUSE, "pause"), (STEP, "one step, if paused"), (RESTART, "restart"), (QUIT, "quit")]
_IDLE_SECONDS = 0.02


@dataclass
class WindowPlayer:
    """Plays episodes in a window, and obeys the keys that pause, step, restart and quit."""

    window: Window
    driver: Driver | Keyboard
    fps: float
    frame_skip: int
    record: FrameSink | None
    paused: bool = False
    last_return: str = ""

    def play(self, episodes: Iterable[DrivenEpisode]) -> None:
        """Play the episodes until they run out or the user quits, and print a line on each."""
        for episode in episodes:
            quit_asked = self._play(episode)
            if episode.rewards:
                print(episode.summary(), flush=True)
                self.last_return = f", last {sum(episode.rewards):.5g}"
            if quit_asked:
                return

    def _play(self, episode: DrivenEpisode) -> bool:
        """Play one episode, and tell whether the user asked to quit."""
        frame = self._take_frame(episode)
        while not episode.over:
            began = time.monotonic()
            key = self.window.next_press()
            if signals.received():  # it was caught, so that the caller can save what it has
                return True
            if key in (QUIT, RESTART):
                return key == QUIT
            if key == PAUSE:
                self.paused = not self.paused
            driver = self._driver_now(key, episode)
            if driver is not None:
                episode.advance(driver, self.frame_skip)
                frame = self._take_frame(episode)
            self._draw(frame, episode, waiting=driver is None)
            period = _IDLE_SECONDS if driver is None else 1 / self.fps
            time.sleep(max(0.0, began + period - time.monotonic()))
        return False

    def _driver_now(self, key: str | None, episode: DrivenEpisode) -> Driver | None:
        """Return the policy or keyboard function that gives the next action, or None to wait."""
        is_halted = self.paused and key != STEP
        if callable(self.driver):
            return None if is_halted else self.driver
        if key is not None:
            self.driver.press(key)
        action = self.driver.action(self.window.held, bool(episode.rewards) or key == STEP)
        return None if is_halted or action is None else lambda _: action

    def _take_frame(self, episode: DrivenEpisode) -> np.ndarray:
        frame = take_frame(episode.drawn_env)
        if self.record is not None:
            self.record(frame)
        return frame

    def _draw(self, frame: np.ndarray, episode: DrivenEpisode, *, waiting: bool) -> None:
        state = ""
        if self.paused:
            state = "paused"
        elif waiting:
            state = "waiting for a key"
        status = [
            f"episode {episode.number}, step {len(episode.rewards)}",
            f"return {sum(episode.rewards):.5g}{self.last_return}",
            state,
        ]
        keys = [] if callable(self.driver) else self.driver.legend()
        self.window.draw(frame, status, episode.rewards, keys + _CONTROLS)
