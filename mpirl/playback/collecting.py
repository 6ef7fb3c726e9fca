"""Plays episodes on every rank for `mpirl collect`, until the dataset is full or it is stopped."""

from itertools import count

from mpirl.datasets.episodes import Episodes
from mpirl.datasets.quota import Allowance, Quota
from mpirl.datasets.recording import EpisodeRecorder
from mpirl.envs.layers import Env
from mpirl.errors import one_line
from mpirl.mpi import signals
from mpirl.mpi.world import World
from mpirl.playback.episodes import DrivenEpisode, Driver
from mpirl.rollout.episodes import EpisodeCap
from mpirl.rollout.evaluation import trial_length
from mpirl.rollout.seeding import SeedDomain, episode_seed, seeded_rng


class DatasetCollector:
    """Records the episodes that a policy, an expert or random actions play, on all ranks.

    An episode is seeded by its number, whichever rank plays it.
    """

    def __init__(
        self, env: Env, driver: Driver, noise: float, seed: int, cap: EpisodeCap, world: World
    ) -> None:
        self._finished: list[Episodes] = []
        self._recorder = EpisodeRecorder(env, self._finished.append)
        self._driver, self._noise = driver, noise
        self._seed = seed
        self._cap = cap
        self._world = world
        self.has_cut = False  # whether this rank cut an episode at the cap
        self.fault: Exception | None = None  # what the environment or the driver raised here

    def fill(self, quota: Quota) -> None:
        """Record episodes until rank 0's `quota` has enough for the dataset or stops. Collective.

        In each round every rank plays one trial, and the quota takes them in order. After a signal
        or a fault on any rank, the finished episodes still count.
        """
        world = self._world
        for trial in count(world.rank, world.size):
            allowance = world.broadcast_object(quota.allowance())
            if allowance is None:
                return
            self._play_round(trial, allowance)
            reports = world.gather((self._finished, self._reason_to_stop()))
            for episodes, _ in reports:
                for episode in episodes:
                    quota.offer(episode)
                    quota.refuse_if_foreseen_too_large()
            for _, reason in reports:
                if reason:
                    quota.give_up(reason)
            self._finished.clear()

    def _play_round(self, trial: int, allowance: Allowance) -> None:
        """Record one round of episodes, one trial on each rank. Collective.

        If any rank finds that the environment never ends an episode, the round is played again with
        a limit on the steps.
        """
        was_endless = self._cap.endless
        try:
            self._play_trial(trial, allowance)
        except Exception as error:  # raised again when the finished episodes are saved
            self.fault = error
        self._cap.endless = any(self._world.allgather(self._cap.endless))
        if self._cap.endless != was_endless:
            self._recorder.finish()
            self._finished.clear()
            self._play_round(trial, allowance)

    def _reason_to_stop(self) -> str:
        if self.fault is not None:
            return f"an episode failed with {one_line(self.fault)}"
        return f"it was stopped by {signals.received()}" if signals.received() else ""

    def _play_trial(self, trial: int, allowance: Allowance) -> None:
        length = trial_length(self._driver)
        earlier = self._world.rank * length  # episodes of this round, each of a step or more
        steps_left = allowance.steps - earlier
        for index in range(length):
            if steps_left <= 0 or earlier + index >= allowance.episodes:
                return
            number = trial * length + index
            rng = seeded_rng(self._seed, SeedDomain.WORKER, number)
            self._recorder.action_space.seed(episode_seed(rng))
            episode = DrivenEpisode(self._recorder, self._seed, number, self._cap, self._driver)
            driver = self._driver
            if self._noise:
                driver = episode.with_noise(driver, self._noise, rng)
            for _ in range(int(min(steps_left, allowance.episode_steps))):
                if signals.received():
                    return
                episode.advance(driver)
                steps_left -= 1
                if episode.over:
                    break
            self.has_cut |= episode.was_cut
            self._recorder.finish()
