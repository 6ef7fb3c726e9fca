"""Puts a worker's replay memory together from the settings."""

from collections.abc import Callable
from functools import partial

from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Learner
from mpirl.algorithms.stored_data import StoredData
from mpirl.envs.images import image_shape, stacked_frames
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
from mpirl.replay.samplers import HindsightSampler, UniformSampler
from mpirl.replay.transfer import fill
from mpirl.settings.replay import Mirror, ReplaySettings


def _mirrors(settings: ReplaySettings, env: FlatEnv) -> list[Mirror]:
    """mpirl's objects may act on some of their components only, and in any order."""
    actuation = optional(env.env, "actuation")
    if not isinstance(actuation, Actuation):
        return settings.mirrors
    return [
        mirror | {"object_action": actuation.places_of(mirror.get("object_action", []))}
        for mirror in settings.mirrors
    ]


class Memories:
    """With `frames`, a buffer stores the frames of images once."""

    def __init__(
        self, job: Job, settings: ReplaySettings, learner: Learner, *, frames: bool = False
    ) -> None:
        self._job, self._settings, self._learner, env = job, settings, learner, job.env
        self._mirrors = self._reflections()
        if settings.moving_share + settings.frontier_share > 1 + 1e-9:
            self._refuse(
                f"moving_share={settings.moving_share} and frontier_share="
                f"{settings.frontier_share} share one batch, so their sum must be at most 1",
                "moving steps take what the frontier leaves",
            )
        self._loader = self._sampler()
        self._is_counted = False
        widths = self._loader.widths(env.layout.size, env.actions.size)
        self._buffer: Callable[[int], ReplayBuffer] = partial(ReplayBuffer, widths=widths)
        self._depth, self.row_bytes = 0, ReplayBuffer.row_bytes(widths)
        if frames and image_shape(env.layout):
            self._depth = stacked_frames(env.env)
            self._buffer = partial(FrameBuffer, widths=widths, depth=self._depth)
            self.row_bytes = FrameBuffer.row_bytes(widths, self._depth)
        self.demo_data = None if settings.demo_file is None else StoredData(job, settings.demo_file)
        self.demos = self._demos(self.demo_data) if self.demo_data else None

    def empty(self) -> Replay:
        settings = self._settings
        if not self._is_counted:  # the first buffer stands for those of all workers
            size = settings.buffer_size * self.row_bytes
            stage = self._job.name
            advice = f"lower the steps of the stage {stage}" if stage else "lower --buffer_size"
            reserve(size, "the buffers", advice, workers=settings.workers)
            self._is_counted = True
        return self.around(self._buffer(settings.buffer_size))

    def filled(self, data: StoredData, steps: range) -> ReplayBuffer:
        episodes = data.episodes.episode_of[steps[-1]] - data.episodes.episode_of[steps[0]] + 1
        buffer = self._buffer(len(steps) + self._depth * int(episodes))
        fill(buffer, self._loader, data.episodes, steps)
        return buffer

    def around(self, buffer: ReplayBuffer) -> Replay:
        settings, priorities, sampler = self._settings, None, self._sampler()
        sampler.load_state_dict(self._loader.state_dict())  # what it has learned from the data
        if settings.prioritized_replay:
            bonuses = settings.prioritized_replay_eps, settings.demo_priority_bonus
            rule = PriorityRule(settings.prioritized_replay_alpha, *bonuses)
            priorities = Priorities(
                buffer,
                len(self.demos or ()),
                rule,
                workers=settings.workers,
                needs_successor=sampler.three_states,
            )
        return Replay(
            buffer,
            sampler,
            self._mirrors,
            settings.n_step,
            self.demos,
            priorities,
            self._learner.takes_states_between,
        )

    def _reflections(self) -> list[Reflection]:
        job, env = self._job, self._job.env
        robots = job.tester.env.actions.size
        mirrors = _mirrors(self._settings, env)
        reflections = fitting(mirrors, env.layout, robots, env.actions.size - robots)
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
        """Raise `fault`, unless the run resumes: its settings cannot change, and it must go on."""
        if not self._settings.resume:
            raise UsageError(fault)
        self._job.notes.append(f"{fault}; {instead}")

    def _demos(self, data: StoredData) -> ReplayBuffer:
        ends, wanted = data.episodes.ends, self._settings.num_demo
        if wanted and wanted > len(ends):
            raise UsageError(
                f"num_demo={wanted} is more than the {len(ends)} episodes in {data.path}"
            )
        return self.filled(data, range(ends[(wanted or 0) - 1]))

    def _sampler(self) -> UniformSampler:
        sampler, learner = self._drawing(), self._learner
        sampler.kept_info, sampler.three_states = learner.kept_info, learner.takes_three_states
        sampler.adds_shown_obs = learner.imitates_every_row
        return sampler

    def _drawing(self) -> UniformSampler:
        settings = self._settings
        if settings.replay_strategy == "none":
            return UniformSampler()
        return HindsightSampler(
            self._job.goal_task,
            settings.replay_strategy,
            settings.replay_k,
            moving_share=settings.moving_share,
            other_goal_share=settings.other_goal_share,
            frontier_share=settings.frontier_share,
            goal_noise=settings.goal_noise,
        )
