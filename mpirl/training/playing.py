"""Implements `--play`, which shows the policy acting after training, as in baselines."""

from dataclasses import replace

import gymnasium

from mpirl.engine.job import Job
from mpirl.errors import UsageError
from mpirl.mpi import signals
from mpirl.playback.rendering import has_display
from mpirl.policy.policy import Policy


def play(job: Job, policy: Policy) -> None:
    """Play `play_episodes` test episodes, in a window if possible, and print their returns."""
    settings = job.settings
    tester = job.envs.tester
    if has_display() and "human" in tester.env.env.metadata.get("render_modes", ()):
        kwargs = settings.env_kwargs | settings.eval_env_kwargs | {"render_mode": "human"}
        tester = replace(tester, env=job.envs.factory.make(kwargs, "a played episode"))
    else:
        print("playing without a window: there is no display, or the environment cannot draw")
    for number in range(settings.play_episodes):
        if signals.received():
            return
        try:
            scores = tester.trial(policy, number)
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"cannot play: {error}") from error
        print(f"episode_rew={scores['return']}", flush=True)
