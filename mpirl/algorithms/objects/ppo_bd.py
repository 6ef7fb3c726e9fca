"""PPO, rewarded also for moving the object as the object would move itself."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from mpirl import logger
from mpirl.algorithms.job import Job
from mpirl.algorithms.objects.locomotion import ObjectSettings, locomotion_stages
from mpirl.algorithms.objects.moving import LEARNED
from mpirl.algorithms.on_policy.ppo import PPO, PPOLearner
from mpirl.algorithms.on_policy.stage import OnPolicyStage, Shaper
from mpirl.algorithms.stage import Stage
from mpirl.rewards.locomotion import LocomotionRewards, combined
from mpirl.rewards.novelty import Gate
from mpirl.rollout.store import Columns
from mpirl.settings import Condition, NonNegative, PositiveCount, setting

GATED = Condition("rnd_gate", lambda s: s.rnd_gate)


@dataclass(frozen=True, kw_only=True)
class PPOBD(PPO, ObjectSettings):
    """PPO with rewards from the object's simulated locomotion, and no hindsight."""

    env = "mpirl/PointPush-v0"
    gamma = 0.98
    aux_form: Literal["summed", "masked"] = setting(
        "summed",
        "r + r_aux, or r + |r| r_aux.",
        only_with=Condition("aux_weight above 0", lambda s: s.aux_weight > 0),
    )
    aux_weight: NonNegative = setting(1.0, "Multiplies r_aux.")
    rnd_gate: bool = setting(False, "Distrust r_aux in states that the object has never seen.")
    pred_th: NonNegative = setting(
        2e-4, "The distillation error above which a state counts as unseen.", only_with=GATED
    )
    gate_updates: PositiveCount = setting(
        4000,
        "Updates of its predictor. With too few, it rejects seen states too.",
        only_with=(GATED, LEARNED),
    )
    object_keeps_learning: bool = setting(
        False, "After each rollout, each stage of the object model does a cycle.", only_with=LEARNED
    )

    def stages(self, job: Job) -> list[Stage]:
        updates = self.gate_updates if self.rnd_gate else 0
        earlier, rewards = locomotion_stages(job, self.aux_form, novelty_updates=updates)
        companions = earlier if self.object_keeps_learning else []
        pretraining, curiosity = self.curiosity_parts(job)
        shapers = [LocomotionShaper(job, self, rewards, companions), *curiosity]
        robot = OnPolicyStage(job, PPOLearner, shapers)
        robot.companions = companions
        return [*earlier, *pretraining, robot]


class LocomotionShaper(Shaper):
    saved = ("rewards", "gate")

    def __init__(
        self, job: Job, settings: PPOBD, rewards: LocomotionRewards, companions: list[Stage]
    ) -> None:
        self._job, self._settings, self._companions = job, settings, companions
        self.rewards, self.gate = rewards, Gate(settings.pred_th, job.world)

    @torch.no_grad()
    def _auxiliary(self, obs: torch.Tensor, next_obs: torch.Tensor) -> torch.Tensor:
        auxiliary = self.rewards.auxiliary(obs, next_obs)
        if self._settings.rnd_gate:
            auxiliary, rejected = self.gate(auxiliary, self.rewards.novelty(next_obs))
            logger.logkv_mean("aux_rejected", rejected)
        return self._settings.aux_weight * auxiliary

    def shape(self, rollouts: list[Columns]) -> None:
        obs, next_obs, reward = self._job.columns(rollouts, "obs", "next_obs", "reward")
        shaped = combined(reward, self._auxiliary(obs, next_obs), self._settings.aux_form)
        for steps, part in zip(rollouts, shaped.view(len(rollouts), -1), strict=True):
            steps["reward"] = part.cpu().numpy()
        for stage in self._companions:
            stage.cycle(stage.budget)

    def write_files(self, folder: Path) -> None:
        self.rewards.write_files(folder)
