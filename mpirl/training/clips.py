"""baselines' `--save_video_interval`: clips of the policy while it trains."""

from itertools import count
from typing import Any

from mpirl.envs.layers import Env
from mpirl.envs.making import env_name, make_env
from mpirl.envs.process_state import restore_callers_state
from mpirl.mpi import signals
from mpirl.mpi.watchdog import extended_timeout
from mpirl.playback.episodes import DrivenEpisode
from mpirl.playback.rendering import check_drawing, frame_rate, make_drawing_env, take_frame
from mpirl.playback.video import check_video, recording
from mpirl.rollout.episodes import EpisodeCap
from mpirl.rollout.seeding import FIRST_INSTANCE, constructor_seed
from mpirl.training.loop import Loop


class Clips:
    """For rank 0. It plays the test episodes on an environment of its own, so the run is unchanged.

    The other ranks wait in their next collective, which is no stall while this one advances.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop, settings = loop, loop.settings
        self._folder = loop.folder / "videos"
        check_video(self._folder / "clip.mp4")
        with extended_timeout():
            drawing = make_drawing_env(env_name(settings.env), self._make_env)
            self._env = loop.job.envs.factory.cleanup.enter_context(drawing)
            check_drawing(self._env)
        self._interval = settings.save_video_interval * settings.workers
        self._due: int | None = None

    def _make_env(self, **more_kwargs: Any) -> Env:
        settings, is_live = self._loop.settings, self._loop.job.envs.factory.live_normalizers
        kwargs = settings.env_kwargs | settings.eval_env_kwargs | more_kwargs
        seed = constructor_seed(settings.seed, FIRST_INSTANCE)
        return make_env(settings.env, kwargs, seed, live_normalizers=is_live)

    def record_if_due(self) -> None:
        steps = self._loop.steps
        if self._due is None:  # the first call of this launch
            self._due = -(-steps // self._interval) * self._interval
        if steps >= self._due and not signals.received():
            self._due = (steps // self._interval + 1) * self._interval
            with self._loop.job.stopwatch.timing("save"):
                self._record(steps)

    def _record(self, steps: int) -> None:
        loop, env = self._loop, self._env
        assert loop.policy is not None
        seed, cap = loop.settings.seed, EpisodeCap(env, loop.job.envs.tester.cap.steps)
        episodes = (DrivenEpisode(env, seed, n, cap, loop.policy) for n in count())
        episode = next(episodes)
        with recording(self._folder / f"step-{steps:09d}.mp4", frame_rate(env)) as add:
            for _ in range(loop.settings.save_video_length):
                if episode.over:
                    episode = next(episodes)
                episode.advance(loop.policy)
                add(take_frame(env))
                if signals.received():  # the checkpoint matters more
                    break
        restore_callers_state()
