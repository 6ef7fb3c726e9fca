"""The tiny runs that `bin/compare-bits` compares, written in documented settings alone.

A case's name is its algorithm, and after a hyphen what it varies.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class RandomEpisodes:
    """Stands for a dataset of random episodes in the case's environment."""


@dataclass(frozen=True)
class RunOf:
    """Stands for the folder of another case's run, or for a file in it."""

    case: str
    file: str = ""


@dataclass(frozen=True)
class Case:
    """The keywords of one call of `mpirl.train`, and how its updates must be computed."""

    settings: dict
    kernels: bool = True  # the C kernels must run
    captured: bool = True  # some updates must be replayed from a captured graph
    stop_at_epoch: int | None = None  # stop the run there, and then resume it


def eager(settings):
    """Return a case whose updates need not be captured."""
    return Case(settings, captured=False)


REACH = {"env": "bit_envs:Reach-v0"}
ENDING = {"env_kwargs": {"ends_at_goal": True}}
ACTUATED = {"env": "bit_envs:ActuatedReach-v0"}
DISCRETE = {"env": "bit_envs:DiscreteReach-v0"}
IMAGES = {"env": "bit_envs:StackedCatch-v0"}
DATA = RandomEpisodes()

RUN = REACH | {
    "seed": 3,
    "workers": 2,
    "total_timesteps": 192,
    "total_epoch_steps": 48,
    "total_test_rollouts": 2,
    "stall_seconds": 0,
    "save_plot": False,
}
NETWORKS = {"hidden": 20, "layers": 2}  # no multiple of the kernels' vector width
STEPPING = {
    "total_start_steps": 48,
    "total_cycle_steps": 12,
    "total_batch_size": 24,
    "total_buffer_size": 144,  # it wraps
    "total_updates_per_step": 0.5,
}
OFF_POLICY = RUN | NETWORKS | STEPPING
OFFLINE = RUN | NETWORKS | {"dataset": DATA, "total_batch_size": 24}
OFFLINE |= {"total_timesteps": 48, "total_epoch_steps": 16}
ON_POLICY = RUN | NETWORKS | {"total_nsteps": 48}
PPO = ON_POLICY | {"noptepochs": 2, "nminibatches": 3}
CEM = RUN | {"population": 10, "total_timesteps": 600, "total_epoch_steps": 200}
DQN = OFF_POLICY | DISCRETE | {"target_interval": 5, "total_exploration_steps": 96}

PRIORITIES = {"prioritized_replay": True}
MIRRORS = {"mirrors": [{"vectors": [0], "goal": [0], "action": [0]}]}
DEMONSTRATIONS = {"demo_file": DATA}
HINDSIGHT = {"replay_strategy": "future"}
CURIOSITY = {
    "curiosity_hidden": 8,
    "curiosity_updates": 3,
    "total_curiosity_batch_size": 12,
    "total_curiosity_buffer_size": 72,
}
ICM = CURIOSITY | {"curiosity": "icm"}

OBJECT = {
    "total_object_timesteps": 96,
    "total_object_batch_size": 12,
    "object_hidden": 6,
    "object_layers": 2,
}
OBJECT_MODEL = OBJECT | {"inverse_updates": 8}
FOLLOW = OFF_POLICY | OBJECT
FOLLOW |= {"trajectory_episodes": 4, "trajectory_updates": 4, "trajectory_hidden": 6}
PROBES = {"total_probe_steps": 36, "probe_episodes": 2, "probe_success": 0.5}
TWO_PUSHERS = {"env": "mpirl/PointPushTwo-v0"}

TASKS = {"env": "bit_envs:ReachTasks-v0"}
META = OFF_POLICY | TASKS | {"meta_batch": 4, "context_size": 5, "latent_size": 2}
PEARL = META | {"encoder_hidden": 6, "prior_steps": 20, "posterior_steps": 40}
PEARL |= {"total_buffer_size": 960, "total_timesteps": 288, "total_epoch_steps": 96}
NP_RL = META | {"total_survey_steps": 96, "process_updates": 4, "process_hidden": 6}

CASES = {
    "her": Case(OFF_POLICY),
    "her-one-worker": Case(OFF_POLICY | ENDING | {"workers": 1, "replay_strategy": "final"}),
    "her-mirrors": Case(
        OFF_POLICY
        | MIRRORS
        | {"workers": 3, "moving_share": 0.5, "frontier_share": 0.3, "goal_noise": 0.1}
        | {"other_goal_share": 0.2, "noise_repeat": 2, "relative_goals": True}
    ),
    "her-demonstrations": Case(OFF_POLICY | DEMONSTRATIONS),
    "her-resumed": Case(OFF_POLICY | PRIORITIES, stop_at_epoch=2),
    "her-torch": Case(OFF_POLICY | {"kernels": "torch"}, kernels=False, captured=False),
    "her-fetch": Case(OFF_POLICY | {"env": "FetchReach-v4", "total_buffer_size": 400}),
    "ddpg": Case(OFF_POLICY | ENDING | {"grad_clip": 0.5, "weight_decay": 0.01}),
    "ddpg-n-step": Case(OFF_POLICY | HINDSIGHT | DEMONSTRATIONS | PRIORITIES | {"n_step": 3}),
    "sac": Case(OFF_POLICY | {"env": "Pendulum-v1", "max_test_steps": 10}),
    "sac-demonstrations": Case(
        OFF_POLICY | HINDSIGHT | DEMONSTRATIONS | {"normalize_rewards": True}
    ),
    "sac-forked": Case(
        {"init_from": RunOf("sac-demonstrations"), "workers": 1, "total_timesteps": 96}
    ),
    "xqc": Case(OFF_POLICY | HINDSIGHT | DEMONSTRATIONS | {"n_step": 2}),
    "xqc-batch-norm": Case(OFF_POLICY | ENDING | {"critic_network": "batch_norm"}),
    "sac_v": Case(OFF_POLICY | PRIORITIES),
    "td3": Case(OFF_POLICY | ENDING | {"n_step": 2}),
    "td3-loaded": Case(OFF_POLICY | {"load_path": RunOf("td3", "policy_latest.pt")}),
    "td3-offline": eager(OFFLINE),
    "dqn": Case(DQN | HINDSIGHT),
    "dqn-images": eager(DQN | IMAGES),
    "dqfd": Case(DQN | DEMONSTRATIONS | {"pretrain_updates": 8}),
    "bc": eager(OFFLINE),
    "bc-discrete": eager(OFFLINE | DISCRETE),
    "dynamics": eager(
        {name: value for name, value in OFFLINE.items() if name != "total_test_rollouts"}
        | {"learn_bounds": True}
    ),
    "ppo": Case(PPO | ENDING | {"ent_coef": 0.01}),
    "ppo-discrete": Case(PPO | {"env": "CartPole-v1", "max_test_steps": 20}, stop_at_epoch=2),
    "ppo-rnd": Case(PPO | CURIOSITY | {"curiosity": "rnd"}),
    "ppo-cosine": Case(PPO | ICM | {"curiosity_bonus": "cosine", "curiosity_top_share": 0.5}),
    "ppo-relative": Case(PPO | DISCRETE | ICM | {"curiosity_bonus": "relative"}),
    "ppo-images": Case(PPO | IMAGES | ICM | {"curiosity_encoder": "conv"}),
    "a2c": Case(ON_POLICY | {"total_nsteps": 12}),
    "trpo": Case(ON_POLICY),
    "icm": Case(ON_POLICY | CURIOSITY | {"env": "mpirl/MountainCarGoal-v0", "max_test_steps": 10}),
    "icm-pretrained": Case(
        ON_POLICY
        | CURIOSITY
        | {"curiosity_encoder": "dense", "curiosity_dataset": DATA, "curiosity_pretrain_updates": 4}
    ),
    "cem": Case(CEM, kernels=False, captured=False),
    "cem-hidden": eager(CEM | {"layers": 1, "hidden": 6, "workers": 3}),
    "ddpg_bd": Case(OFF_POLICY | OBJECT_MODEL),
    "ddpg_bd-push": Case(
        OFF_POLICY | OBJECT_MODEL | {"env": "mpirl/PointPush-v0", "aux_form": "masked"}
    ),
    "maddpg": Case(OFF_POLICY | ACTUATED | MIRRORS),
    "maddpg-two-robots": Case(OFF_POLICY | TWO_PUSHERS),
    "maddpg_r": Case(OFF_POLICY | ACTUATED | PRIORITIES),
    "maddpg_rae": Case(OFF_POLICY | ACTUATED),
    "maddpg_bd": Case(OFF_POLICY | ACTUATED | OBJECT_MODEL),
    "follow_object": Case(FOLLOW | PROBES),
    "follow_object-fixed": Case(FOLLOW | {"subgoals": "fixed", "subgoal_steps": 3}),
    "follow_object-two-robots": Case(FOLLOW | PROBES | TWO_PUSHERS | {"actors": "per_robot"}),
    "ppo_bd": Case(
        PPO
        | OBJECT_MODEL
        | {"rnd_gate": True, "pred_th": 0.15, "gate_updates": 8, "object_keeps_learning": True}
    ),
    "pearl": Case(PEARL),
    "pearl-task-data": Case(PEARL | {"task_data": DATA, "encode_next_obs": True}),
    "pearl_finetune": Case(RUN | STEPPING | TASKS | {"meta_run": RunOf("pearl")}),
    "pearl_hierarchy": Case(PEARL | {"total_low_batch_size": 12}),
    "np_rl": Case(NP_RL | {"env": "mpirl/PointGoal-v0"}),
    "np_rl-samples": Case(NP_RL | {"latent_samples": 2, "task_data": DATA}),
}


def algorithm_of(name):
    """Return the algorithm that a case trains."""
    return name.partition("-")[0]
