"""Builds each worker's experience replay: its buffer, sampler, symmetries and priorities."""

from collections.abc import Callable
from functools import partial

import numpy as np

from mpirl.engine.job import Job
from mpirl.engine.stored_data import StoredData
from mpirl.envs.images import stacked_frames
from mpirl.envs.layers import optional
from mpirl.envs.objects.actuation import Actuation
from mpirl.envs.stepping import FlatEnv
from mpirl.errors import UsageError
from mpirl.memory import reserve
from mpirl.replay.buffer import ReplayBuffer
from mpirl.replay.frames import FrameBuffer
from mpirl.replay.mirrors import Reflection, fitting
from mpirl.replay.priorities import Priorities, PriorityRule
from mpirl.replay.replay import Replay
from mpirl.replay.samplers import HindsightSampler, SampleContents, UniformSampler
from mpirl.replay.shifts import RandomShift
from mpirl.replay.transfer import fill
from mpirl.settings.replay import ReplaySettings
from mpirl.settings.sampling import Mirror


class ReplayFactory:
    """A factory of the workers' replay buffers, which share demonstrations and symmetries."""

    def __init__(self, job: Job, contents: SampleContents) -> None:
        """Work out the layout of the replay buffers, and load any demonstrations."""
        self._job, self._contents = job, contents
        self._settings = settings = job.settings_as(ReplaySettings)
        self._reflections = self._make_reflections()
        if settings.moving_share + settings.frontier_share > 1 + 1e-9:
            self._refuse(
                f"moving_share={settings.moving_share} and frontier_share="
                f"{settings.frontier_share} share one batch, so their sum must be at most 1",
                "moving steps take what the frontier leaves",
            )
        self._dataset_sampler = self._make_sampler()  # turns a dataset's steps into rows
        self._is_counted = False

        widths = self._dataset_sampler.widths(job.env.layout.size, job.env.actions.size)
        self._make_buffer: Callable[[int], ReplayBuffer] = partial(ReplayBuffer, widths=widths)
        self._depth = 0  # the frames in one observation
        self.row_bytes = ReplayBuffer.row_bytes(widths)
        images = job.images
        if spans := [(i.columns.start, i.columns.stop) for i in images if i.is_bytes]:
            self._depth = depth = stacked_frames(job.env.env)
            self._make_buffer = partial(FrameBuffer, widths=widths, images=spans, depth=depth)
            self.row_bytes = FrameBuffer.row_bytes(widths, spans, depth)
        shifts = (RandomShift.of(image, settings.random_shift) for image in images)
        self._shifts = [shift for shift in shifts if shift.pixels]

        self.demo_data = None if settings.demo_file is None else StoredData(job, settings.demo_file)
        self.demos = self._load_demonstrations(self.demo_data) if self.demo_data else None

    def empty(self) -> Replay:
        """Make an empty replay buffer, with its sampler, for `buffer_size` transitions."""
        settings = self._settings
        if not self._is_counted:  # the first buffer stands for those of all workers
            size = settings.buffer_size * self.row_bytes
            stage = self._job.name
            advice = f"lower the steps of the stage {stage}" if stage else "lower --buffer_size"
            reserve(size, "the buffers", advice, workers=settings.workers)
            self._is_counted = True
        return self._around(self._make_buffer(settings.buffer_size), saves_buffer=True)

    def of_dataset(self, data: StoredData, steps: range) -> Replay:
        """Make a replay buffer that is filled with some steps of a dataset.

        Each launch fills it anew, so checkpoints leave it out.
        """
        return self._around(self._filled(data, steps), saves_buffer=False)

    def _filled(self, data: StoredData, steps: range) -> ReplayBuffer:
        episodes = data.episodes.episode_of[steps[-1]] - data.episodes.episode_of[steps[0]] + 1
        buffer = self._make_buffer(len(steps) + self._depth * int(episodes))
        fill(buffer, self._dataset_sampler, data.episodes, steps)
        return buffer

    def _around(self, buffer: ReplayBuffer, *, saves_buffer: bool) -> Replay:
        settings, sampler = self._settings, self._make_sampler()
        sampler.load_state_dict(self._dataset_sampler.state_dict())  # what the data has shown it
        priorities = None
        if settings.prioritized_replay:
            bonuses = settings.prioritized_replay_eps, settings.demo_priority_bonus
            priorities = Priorities(
                buffer,
                len(self.demos or ()),
                PriorityRule(settings.prioritized_replay_alpha, *bonuses),
                workers=settings.workers,
                needs_successor=self._contents.successor,
            )
        return Replay(
            buffer,
            sampler,
            self._reflections,
            settings.n_step,
            self.demos,
            priorities,
            saves_buffer,
            self._shifts,
        )

    def _make_reflections(self) -> list[Reflection]:
        job, env = self._job, self._job.env
        tested_actions = job.envs.tester.env.actions.size  # training may add an object's to them
        mirrors = _with_actuated_components(self._settings.mirrors, env)
        reflections = fitting(
            mirrors, env.layout, tested_actions, env.actions.size - tested_actions
        )
        if len(reflections) < len(mirrors):
            job.notes.append("mirrors whose sizes are not this environment's are left out")
        possible = []
        for reflection in reflections:
            if fault := reflection.fault(env.env.observation_space, env.layout, env.actions):
                self._refuse(f"mirrors: {fault}", "that mirror is left out")
            else:
                possible.append(reflection)
        return possible

    def _refuse(self, fault: str, instead: str) -> None:
        """Raise an error about bad settings, or only note it if the run resumes and must go on."""
        if not self._job.has_checkpoint:
            raise UsageError(fault)
        self._job.notes.append(f"{fault}; {instead}")

    def _load_demonstrations(self, data: StoredData) -> ReplayBuffer:
        ends = data.episodes.ends
        wanted = self._settings.num_demo or len(ends)
        if wanted > len(ends):
            raise UsageError(
                f"num_demo={wanted} is more than the {len(ends)} episodes in {data.path}"
            )
        return self._filled(data, range(ends[wanted - 1]))

    def _make_sampler(self) -> UniformSampler:
        settings = self._settings
        if settings.replay_strategy == "none":
            return UniformSampler(self._contents)
        if np.any(settings.progress_reward):  # a preset may have asked for it
            self._job.notes.append(
                "progress_reward is added to replayed rewards; logged returns are the task's own"
            )
        return HindsightSampler(
            self._job.envs.goal_task,
            settings.replay_strategy,
            settings.replay_k,
            self._contents,
            moving_share=settings.moving_share,
            other_goal_share=settings.other_goal_share,
            frontier_share=settings.frontier_share,
            goal_noise=settings.goal_noise,
            progress_reward=settings.progress_reward,
        )


def _with_actuated_components(mirrors: list[Mirror], env: FlatEnv) -> list[Mirror]:
    """Adapt mirror symmetries to a task in which the manipulated object has actions of its own.

    Each mirror's `object_action` is pointed at the components that this object really acts on.
    """
    actuation = optional(env.env, "actuation")
    if not isinstance(actuation, Actuation):
        return mirrors
    return [
        mirror | {"object_action": actuation.places_of(mirror.get("object_action", []))}
        for mirror in mirrors
    ]
