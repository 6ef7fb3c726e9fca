"""Upgrades checkpoints and policies of earlier formats to the present one, as they are read.

A checkpoint holds the names of attributes. Whoever renames or adds a saved attribute does the same
to old checkpoints here, and `tests/training/test_stored_runs.py` resumes real ones.
"""

import math
import re

from mpirl.storage.state import State


def checkpoint_from_format_1(content: State) -> None:
    """Upgrade the content of a checkpoint's file in place, be it the learner's or a worker's."""
    state = content["state"]
    if "stages" in state:
        state["exact_on"].setdefault("kernels", "torch")
        state.setdefault("stage_names", [""])
        for stage in state["stages"]:
            _upgrade_stage(stage)
    else:
        for worker_in_stage in state.values():
            _upgrade_worker(worker_in_stage)


def checkpoint_from_format_2(content: State) -> None:
    """Upgrade a checkpoint's file in place. Its run has no record of the untrained scores."""
    if loop := content["state"].get("loop"):
        loop["record"] = {"untrained": {}, "best": {}, "training_returns": [math.inf, -math.inf]}
    for stage in content["state"].get("stages", ()):
        if "return_moments" in stage:  # of an on-policy algorithm
            stage["has_seen_reward"] = True
        learner = stage.get("learner", {})
        for name in learner.keys() & {"actor", "target"}:  # of dqn
            learner[name] = _with_encoder_in_network(learner[name])
    if loop and loop["policies"]["_best"]:
        policy_from_format_2(loop["policies"]["_best"])
    for worker in () if "stages" in content["state"] else content["state"].values():
        if "_episode_seed" in worker:
            worker["episode_seed"] = worker.pop("_episode_seed")
        for holder in (worker.get("experience") or {}, worker["shaper_state"]):
            if "frames" in (buffer := holder.get("buffer", {})):
                buffer["images"] = [[0, buffer["widths"]["obs"]]]


def policy_from_format_2(content: State) -> None:
    """Upgrade a policy file in place. The convolutions of a Q-network become its encoder."""
    network = content["network"]
    if shape := network.pop("image", None):
        *frames, height, width, colours = shape if shape[2:] and shape[-1] <= 4 else (*shape, 1)
        image = {"start": 0, "axes": [math.prod(frames), height, width, colours], "is_raw": True}
        network["encoder"] = {
            "kind": "conv",
            "inputs": math.prod(shape),
            "images": [image],
            "squeezed": 0,
        }
        content["weights"] = _with_encoder_in_network(content["weights"], "actor.")


def _with_encoder_in_network(weights: State, prefix: str = "") -> State:
    """Rename the weights of a Q-network that has convolutions. Others stay as they are."""
    if not isinstance(weights, dict) or f"{prefix}encoder.layers.0.weight" not in weights:
        return weights
    places = {"mlp": "mlp.network", "encoder": "mlp.encoder.convolutions.0"}
    pattern = re.compile(f"(?<=^{re.escape(prefix)})(mlp|encoder)")
    return {pattern.sub(lambda part: places[part[0]], name): weights[name] for name in weights}


def _upgrade_stage(stage: State) -> None:
    stage.setdefault("reports_success", False)
    stage.setdefault("test_cap", {"endless": False})
    if "variance" in stage:  # of cem
        stage.setdefault("training_cap", {"endless": False})
    if "return_moments" in stage:  # of an on-policy algorithm
        stage["minibatch_updates"] = 0
    if "rewards" in stage:
        stage["shapers"] = [stage.pop("rewards")]
    if "sides" in stage.get("learner", {}):  # of a team
        learner = stage["learner"]
        learner["critic_groups"] = learner.pop("sides")
        learner["object_agent"] = learner.pop("partner")


def _upgrade_worker(worker: State) -> None:
    experience = worker["experience"] = worker.pop("memory")
    worker["shaper_state"] = {}
    _add_goal_tolerances(experience)
    if experience and "curiosity_rng" in experience:
        worker["shaper_state"] = {key: experience.pop(key) for key in ("buffer", "curiosity_rng")}
    if "log" in worker:
        worker.setdefault("options", None)
        worker["log"].setdefault("reports_success", False)
        worker["log"].setdefault("_silent_episodes", 0)


def _add_goal_tolerances(state: object) -> None:
    """Upgrade an old checkpoint: give each hindsight sampler in it a fresh goal tolerance."""
    if isinstance(state, dict):
        if "ends_on_success" in state:
            state["tolerance"] = {"largest_ending": 0.0, "smallest_continuing": math.inf}
        state = list(state.values())
    if isinstance(state, list):
        for part in state:
            _add_goal_tolerances(part)
