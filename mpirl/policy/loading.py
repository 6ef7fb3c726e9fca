"""Rebuilds a policy from its file, which describes the inputs, the network and the action scale."""

import os
from pathlib import Path
from typing import Any

import torch

from mpirl.envs.actions import described_actions
from mpirl.envs.process_state import default_dtype
from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError
from mpirl.memory import TooLargeError
from mpirl.nets.normalizer import InputRules, Normalizer
from mpirl.policy.kinds import actor_class, policy_state_class
from mpirl.policy.policy import BEST_POLICY, POLICY_FILE, Policy


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Read a policy file, or the best policy of a run folder. It needs no MPI."""
    file = Path(path).expanduser()
    if file.is_dir():
        file /= BEST_POLICY
    content = POLICY_FILE.read(file)
    try:
        return policy_from_snapshot(content)
    except TooLargeError as error:
        raise UsageError(f"cannot load {file}: {error.shortage}") from None
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"the parts of the policy file {file} do not fit together") from error


@default_dtype(torch.float32)
def policy_from_snapshot(snapshot: dict[str, Any]) -> Policy:
    """Build the policy that `Policy.snapshot` returned, whatever torch's default dtype is."""
    layout = ObservationLayout.from_description(snapshot["observations"])
    normalized_layout, policy_state = layout, None
    if snapshot.get("recall"):
        arguments = dict(snapshot["recall"])
        normalized_layout = ObservationLayout.from_description(arguments.pop("seen"))
        policy_state = policy_state_class(arguments.pop("kind"))(**arguments)
    normalizer = Normalizer(normalized_layout, InputRules(**snapshot["inputs"]))
    arguments = dict(snapshot["network"])
    actor = actor_class(arguments.pop("kind"))(**arguments)
    policy = Policy(normalizer, actor, described_actions(snapshot["actions"]), policy_state, layout)
    policy.networks.load_state_dict(snapshot["weights"])
    policy.task = snapshot.get("task")
    return policy
