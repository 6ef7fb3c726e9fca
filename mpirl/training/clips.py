"""`--save_video_interval` records video clips of the policy while it trains, as in baselines."""

import math
from itertools import count
from pathlib import Path
from typing import Any

from mpirl import logger
from mpirl.engine.job import Job
from mpirl.envs.layers import Env
from mpirl.envs.making import env_name, make_env
from mpirl.envs.process_state import restore_callers_state
from mpirl.mpi import signals
from mpirl.mpi.watchdog import extended_timeout
from mpirl.playback.episodes import DrivenEpisode
from mpirl.playback.rendering import check_drawing, frame_rate, make_drawing_env, take_frame
from mpirl.playback.video import check_video, recording
from mpirl.policy.policy import Policy
from mpirl.rollout.episodes import EpisodeCap
from mpirl.rollout.seeding import FIRST_INSTANCE, constructor_seed
from mpirl.training.loop import Loop


class ClipRecorder:
    """Records video clips of the policy on rank 0, into the run folder's `videos`.

    It plays the test episodes on an environment of its own, so the run is unchanged. The other
    ranks wait in their next collective, which is no stall while this one advances.
    """

    def __init__(self, job: Job, run_folder: Path) -> None:
        self._job = job
        self._folder = run_folder / "videos"
        check_video(self._folder / "clip.mp4")
        with extended_timeout():
            drawing_env = make_drawing_env(env_name(job.settings.env), self._make_env)
            self._env = job.envs.factory.cleanup.enter_context(drawing_env)
            check_drawing(self._env)
        self._interval = job.settings.save_video_interval * job.settings.workers
        self._due: int | None = None  # the total of steps at which the next clip is recorded

    def _make_env(self, **more_kwargs: Any) -> Env:
        settings = self._job.settings
        kwargs = settings.env_kwargs | settings.eval_env_kwargs | more_kwargs
        seed = constructor_seed(settings.seed, FIRST_INSTANCE)
        is_live = self._job.envs.factory.live_normalizers
        return make_env(
            settings.env,
            kwargs,
            seed,
            live_normalizers=is_live,
            fast_simulator=settings.fast_simulator,
            action_masks=settings.action_masks,
        )

    def record_if_due(self, loop: Loop) -> None:
        """Record a video clip of the policy, if training has reached a step where one is due."""
        steps = loop.steps
        if self._due is None:  # the first call of this launch
            self._due = math.ceil(steps / self._interval) * self._interval
        if steps >= self._due and not signals.received():
            self._due = (steps // self._interval + 1) * self._interval
            assert loop.policy is not None
            with self._job.stopwatch.timing("save"):
                try:
                    self._record(loop.policy, self._folder / f"step-{steps:09d}.mp4")
                except Exception as error:  # a clip is not worth the run
                    logger.warn(f"recorded no clip at step {steps}: {error}")
                restore_callers_state()

    def _record(self, policy: Policy, path: Path) -> None:
        env = self._env
        settings = self._job.settings
        cap = EpisodeCap(env, self._job.envs.tester.cap.steps)
        episodes = (DrivenEpisode(env, settings.seed, number, cap, policy) for number in count())
        episode = next(episodes)
        with recording(path, frame_rate(env)) as add_frame:
            for _ in range(settings.save_video_length):
                if episode.over:
                    episode = next(episodes)
                episode.advance(policy)
                add_frame(take_frame(env))
                if signals.received():  # the checkpoint matters more
                    break
