"""How `test_effects.py` changes each setting, and how it breaks each declared condition."""

from runs import DATA

# For each setting that shapes the experiment: options that change it, and what it depends on.
HINDSIGHT, LEARNED_ALPHA = {"hindsight": True}, {"alpha": None}
DEMOS, PRIORITIZED = {"demo_file": DATA}, {"prioritized_replay": True}
NEAR_GOALS = {"env_kwargs": {"radius": 1}}  # so that the returns of a poor policy differ
EVEN = {"prioritized_replay": False}
CURIOUS, DENSE = {"curiosity": "icm"}, {"curiosity": "icm", "curiosity_encoder": "dense"}
TWO_OBJECTS = {"env": "mpirl/FetchStack2-v0", "preset": "none"}
TWO_OBJECTS |= {"total_test_rollouts": 0, "max_test_steps": 3}  # since MuJoCo's steps are dear
CHANGES_WITH = [
    (HINDSIGHT | EVEN, {"moving_share": 0.5, "frontier_share": 0.5}),
    (DEMOS, {"num_demo": 2, "bc_loss": False, "q_filter": False}),
    (DEMOS, {"prm_loss_weight": 1, "aux_loss_weight": 1}),
    (DEMOS | EVEN | {"bc_loss": False}, {"demo_share": 0.5}),
    (DEMOS | PRIORITIZED, {"demo_priority_bonus": 0.1}),
    (EVEN, PRIORITIZED),
    ({"weight_decay": 0.1}, {"decoupled_weight_decay": True}),
    (PRIORITIZED, {"prioritized_replay_alpha": 1, "prioritized_replay_eps": 2}),
    (PRIORITIZED, {"prioritized_replay_beta0": 0.1, "prioritized_replay_beta_iters": 5}),
    ({"dataset": DATA}, {"bc_alpha": 0.001}),
    ({"task_parameters": 1}, {"task_mode": "remove"}),
    ({"task_parameters": 1, "task_mode": "scale"}, {"task_range": "0,5"}),
    ({"learn_bounds": True}, {"bound_quantile": 0.2}),
    ({"rnd_gate": True}, {"pred_th": 10, "gate_updates": 3}),
    ({"subgoals": "fixed"}, {"subgoal_steps": 2}),
    ({"env": "mpirl/PointPushTwo-v0"}, {"actors": "per_robot"}),
    (TWO_OBJECTS, {"critic_per_object": True}),
    ({"probe_success": 0}, {"total_probe_steps": 10}),
    ({"total_probe_steps": 6, "probe_success": 0.5}, {"probe_episodes": 1}),
    ({"network": "layer_norm"}, {"network_kwargs": {"dropout": 0.5}}),
    ({"network": "lstm"}, {"memory_units": 3, "sequence_length": 2}),
    ({"total_nsteps": 24}, {"lr_schedule": "cosine"}),
    (CURIOUS, {"curiosity": "rnd", "external_weight": 0.5, "curiosity_bonus": "cosine"}),
    (CURIOUS, {"curiosity_top_share": 0.5, "curiosity_encoder": "identity", "curiosity_hidden": 5}),
    (CURIOUS, {"curiosity_forward_weight": 0.2, "curiosity_lr": 0.1, "curiosity_updates": 2}),
    (CURIOUS, {"total_curiosity_batch_size": 7, "total_curiosity_buffer_size": 30}),
    (DENSE, {"curiosity_features": 3, "curiosity_freeze": "encoder"}),
    (CURIOUS | {"curiosity_dataset": DATA}, {"curiosity_pretrain_updates": 4}),
]
CHANGES = {
    "nsteps": ({"total_nsteps": 36}, {}),
    "exploration_steps": ({"total_exploration_steps": 10}, {}),
    "num_timesteps": ({"total_timesteps": 90}, {}),
    "epoch_steps": ({"total_epoch_steps": 48}, {}),
    "n_test_rollouts": ({"total_test_rollouts": 6}, NEAR_GOALS),
    "env_kwargs": ({"env_kwargs": {"radius": 3}}, {}),
    "eval_env_kwargs": ({"eval_env_kwargs": {"radius": 3}}, {}),
    "workers": ({"workers": 2}, {"total_test_rollouts": 2}),
    "double_q": ({"double_q": False}, {"lr": 0.1}),
    "batch_size": ({"total_batch_size": 19}, {}),
    "buffer_size": ({"total_buffer_size": 60}, {}),
    "start_steps": ({"total_start_steps": 40}, {}),
    "cycle_steps": ({"total_cycle_steps": 8}, {}),
    "updates_per_step": ({"total_updates_per_step": 0.3}, {}),
    "normalize_rewards": (
        {"normalize_rewards": True},
        {"normalize_rewards": False, "reward_transform": "log"} | HINDSIGHT,
    ),
    "replay_k": ({"replay_k": 1}, HINDSIGHT),
    "other_goal_share": ({"other_goal_share": 0.5}, HINDSIGHT),
    "goal_noise": ({"goal_noise": 0.1}, HINDSIGHT),
    "object_timesteps": ({"total_object_timesteps": 80}, {}),
    "survey_steps": ({"total_survey_steps": 80}, {}),
    "low_batch_size": ({"total_low_batch_size": 11}, {}),
    "object_batch_size": ({"total_object_batch_size": 11}, {}),
    # A tiny range of returns, so that the floor is reached within a few updates.
    "clip_return": ({"clip_return": False}, {"gamma": 0.01, "reward_scale": 0.001}),
    "initial_alpha": ({"initial_alpha": 0.5}, LEARNED_ALPHA),
    "alpha_lr": ({"alpha_lr": 0.1}, LEARNED_ALPHA),
    "target_entropy": ({"target_entropy": 3}, LEARNED_ALPHA),
} | {
    name: ({name: value}, {})
    for name, value in {
        "seed": 1,
        "max_test_steps": 5,
        "info_keywords": "effort",
        "precision": "bf16",
        "noise_repeat": 3,
        "hidden": 9,
        "layers": 1,
        "network": "layer_norm",
        "actor_network": "layer_norm",
        "critic_network": "layer_norm",
        "gamma": 0.5,
        "actor_lr": 0.01,
        "critic_lr": 0.01,
        "tau": 0.5,
        "grad_clip": 0.01,
        "weight_decay": 0.1,
        "reward_scale": 2,
        "normalize_observations": False,
        "norm_eps": 2,
        "norm_clip": 0.5,
        "clip_obs": 0.5,
        "replay_strategy": "final",
        "relative_goals": True,
        "observe_achieved_goal": False,
        "noise_eps": 0.5,
        "random_eps": 0.9,
        "action_l2": 0.5,
        "target_interval": 3,
        "clip_Q_neg": -0.5,
        "test_with_polyak": True,
        "target_noise": 0.4,
        "noise_clip": 0.1,
        "policy_delay": 3,
        "alpha": 0.05,
        "n_step": 3,
        "reward_transform": "log",
        "dueling": False,
        "exploration_final_eps": 0.9,
        "pretrain_updates": 4,
        "margin": 0.1,
        "margin_weight": 0.1,
        "n_step_weight": 0.1,
        "validation_share": 0.5,
        "lr": 0.01,
        "residual": False,
        "task_parameters": 1,
        "learn_bounds": True,
        "lam": 0.5,
        "ent_coef": 0.1,
        "noptepochs": 1,
        "nminibatches": 3,
        "minibatch_size": 16,
        "atoms": 7,
        "cliprange": 1e-4,
        "vf_coef": 0.1,
        "max_grad_norm": 0.01,
        "max_kl": 0.1,
        "cg_iters": 1,
        "cg_damping": 1,
        "vf_stepsize": 0.1,
        "vf_iters": 1,
        "aux_weight": 0.5,
        "rnd_gate": True,
        "object_keeps_learning": True,
        "population": 12,
        "elite_share": 0.5,
        "initial_std": 0.3,
        "extra_variance": 2,
        "extra_iterations": 1,
        "mirrors": [{"vectors": [0]}],
        "aux_form": "masked",
        "inverse_updates": 4,
        "object_hidden": 5,
        "object_layers": 1,
        "object_gamma": 0.5,
        "object_lr": 0.01,
        "object_noise_eps": 0.5,
        "object_random_eps": 0.9,
        "ai_object_rate": 1,
        "critic_inputs": "own",
        "subgoals": "fixed",
        "trajectory_episodes": 5,
        "trajectory_updates": 3,
        "trajectory_hidden": 5,
        "real_goal_share": 1,
        "probe_success": 0,
        "latent_size": 3,
        "meta_batch": 2,
        "context_size": 4,
        "encoder_hidden": 5,
        "encode_next_obs": True,
        "kl_weight": 1,
        "policy_l2": 1,
        "prior_steps": 30,
        "posterior_steps": 0,
        "adaptation_episodes": 2,
        "infer_after": 2,
        "goal_steps": 3,
        "goal_range": 0.2,
        "relabel_share": 1,
        "low_gamma": 0.5,
        "process_updates": 3,
        "process_hidden": 5,
        "aggregation": "tanh",
        "decoder_std": 1,
        "latent_samples": 2,
        "task": 7,
        "freeze_z": False,
    }.items()
}
CHANGES |= {
    name.removeprefix("total_"): ({name: value}, base)
    for base, changes in CHANGES_WITH
    for name, value in changes.items()
}
BRIEF = {"preset": "none", "total_epoch_steps": 600, "total_test_rollouts": 1}
# These choose the task, the hardware or files, need a task of their own, or say when to save.
TESTED_ELSEWHERE = {
    *("observation_origin", "seek_novelty"),
    *("most_test_rollouts", "action_masks", "encoder", "encoder_kwargs", "random_shift"),
    *("alg", "env", "preset", "grow_preset", "config"),
    *("kernels", "device", "capture", "fast_simulator"),
    *("log_path", "resume", "init_from", "checkpoint_seconds", "stall_seconds", "max_seconds"),
    *("load_path", "save_path", "policy_save_interval", "save_plot"),
    *("save_video_interval", "save_video_length", "play", "play_episodes"),
    *("dataset", "demo_file", "task_data", "object_model", "meta_run"),
    *("curiosity_model", "curiosity_load", "curiosity_dataset", "curiosity_histograms"),
}
OF_INPUTS = "normalize_observations", "norm_eps", "norm_clip", "clip_obs"
# Another run has fixed these, so that not even a params.json may change them.
FIXED = {"pearl_finetune": {"hidden", "layers", *OF_INPUTS}}
# Those, and the settings that an algorithm has no use for.
ALWAYS_REFUSED = FIXED | {
    "bc": {"info_keywords"},
    "dynamics": {"eval_env_kwargs", "info_keywords", "n_test_rollouts", "max_test_steps"},
    "cem": {"info_keywords", "precision"},
}
# Workers bound the ranks and multiply the per-worker counts, but cem promises the same bits on any.
WITHOUT_EFFECT = {"cem": {"workers"}}

# Ways to run that use other learners or rewards: the algorithm, its options, and the settings
# that this code reads (None for all).
OF_REWARDS = "reward_transform", "reward_scale", "normalize_rewards", "gamma", "clip_Q_neg"
OF_LEARNERS = "actor_lr", "critic_lr", "tau", "target_interval", "action_l2", "test_with_polyak"
TWO_ROBOTS = {"env": "mpirl/PointPushTwo-v0"}
MODES = {
    "offline": ("td3", {"dataset": DATA, "bc_loss": True}, None),
    "images": (
        "dqn",
        {"env": "toy_envs:Catch"},
        (*OF_INPUTS, "hidden", "layers", "network", "dueling"),
    ),
    "demonstrations": ("dqfd", {}, (*OF_REWARDS[:-1], "double_q", "n_step", "tau")),
    "auxiliary critics": ("ddpg_bd", {}, OF_REWARDS),
    "fixed sub-goals": ("follow_object", {"subgoals": "fixed"}, OF_REWARDS),
    "an actor per robot": ("follow_object", TWO_ROBOTS | {"actors": "per_robot"}, OF_LEARNERS),
    "two robots": ("maddpg", TWO_ROBOTS, ("critic_inputs", "ai_object_rate")),
    "distillation": ("ppo", {"curiosity": "rnd"}, ("curiosity_hidden", "curiosity_lr")),
}

# For each condition, by its text: stored values that break it. With `alg`, for that one alone.
OWN_RUN = "the folder of the run in which the conditions hold"
BREAKS = {
    "an algorithm that learns a policy": {"alg": "dynamics"},
    "an environment (--env)": {"alg": "bc", "env": "none"},
    "online training (no dataset)": {"dataset": DATA},
    "monitor files, which cem does not write": {},
    "gradient updates, which cem does not take": {},
    "save_video_interval": {"save_video_interval": 0},
    "play": {"play": False},
    "normalize_observations": {"normalize_observations": False},
    "one number for hidden": {"hidden": [8, 6]},
    "actor_network or critic_network unset": {"actor_network": "mlp", "critic_network": "mlp"},
    "a network other than mlp": {"network": "mlp"},
    "weight_decay above 0": {"weight_decay": 0},
    "hindsight": {"replay_strategy": "none"},
    "replay_k above 0": {"replay_k": 0},
    "other_goal_share below 1": {"other_goal_share": 1},
    "prioritized_replay": {"prioritized_replay": False},
    "no prioritized_replay": {"prioritized_replay": True},
    "prioritized_replay_alpha above 0": {"prioritized_replay_alpha": 0},
    "prioritized_replay_beta0 below 1": {"prioritized_replay_beta0": 1},
    "demo_file": {"demo_file": None},
    "bc_loss": {"bc_loss": False},
    "aux_loss_weight above 0": {"aux_loss_weight": 0},
    "random_eps below 1": {"random_eps": 1},
    "gamma below 1": {"gamma": 1},
    "no clip_Q_neg": {"clip_Q_neg": -0.5},
    "alpha=none, a learned temperature": {"alpha": 0.1},
    "dataset": {"dataset": None},
    "noise_clip above 0": {"noise_clip": 0},
    "target_noise above 0": {"target_noise": 0},
    "network=lstm or gru": {"network": "mlp"},
    "an image to encode": {},
    "an encoder of your own": {"encoder": "auto"},
    "continuous actions": {"env": "toy_envs:PointChoice-v0"},
    "a target network that lags": {"target_interval": 1, "tau": 1},
    "exploration_final_eps below 1": {"exploration_final_eps": 1},
    "margin_weight above 0": {"margin_weight": 0},
    "n_step above 1": {"n_step": 1},
    "no object_model": {"object_model": OWN_RUN},
    "actuated episodes (ai_object_rate above 0)": {"env": "mpirl/PointPushTwo-v0"},
    "no object_model, or actuated episodes": {"object_model": OWN_RUN, "ai_object_rate": 0},
    "subgoals=progressive": {"subgoals": "fixed"},
    "subgoals=fixed": {"subgoals": "progressive"},
    "several objects": {"env": "toy_envs:PointGoal-v0"},
    "rnd_gate": {"rnd_gate": False},
    "aux_weight above 0": {"aux_weight": 0},
    "task_parameters": {"task_parameters": 0},
    "task_mode=scale": {"task_mode": "keep"},
    "learn_bounds": {"learn_bounds": False},
    "several updates on a rollout": {"noptepochs": 1, "nminibatches": 1},
    "no nminibatches": {"nminibatches": 2},
    "curiosity": {"curiosity": "none"},
    "curiosity=icm": {"curiosity": "rnd"},
    "curiosity_encoder=dense or conv": {"curiosity_encoder": "identity"},
    "curiosity_model": {"curiosity_model": None},
    "curiosity_dataset": {"curiosity_dataset": None},
    "external_weight below 1": {"external_weight": 1},
    "curiosity=icm and an encoder that learns": {"curiosity_encoder": "identity"},
    "curiosity_freeze other than all": {"curiosity_model": OWN_RUN, "curiosity_freeze": "all"},
    "a curiosity model that learns": {"curiosity_model": OWN_RUN, "curiosity_updates": 0},
    "an encoder that is learned, loaded or pre-trained": {"curiosity": "rnd"},
    "track=tensorboard": {},
    "layers": {"layers": 0},
    "extra_variance above 0": {"extra_variance": 0},
}
# These name a file, leave one or need another task. Where a condition is broken, only their refusal
# is tried.
OF_FILES = {
    "load_path": (OWN_RUN, {}),
    "most_test_rollouts": (1, {}),
    "random_shift": (1, {}),
    "encoder_kwargs": ({"width": 3}, {}),
    "save_path": ("policy.pt", {}),
    "policy_save_interval": (1, {}),
    "save_video_interval": (5, {}),
    "save_video_length": (7, {}),
    "play": (True, {}),
    "play_episodes": (3, {}),
    "curiosity_model": (OWN_RUN, {}),
    "curiosity_dataset": (DATA, {}),
    "curiosity_load": ("encoder", CURIOUS),
    "curiosity_histograms": (True, CURIOUS),
}
# With these broken, only the refusal is tried, since a stored value has a side effect.
REFUSAL_ALONE = {
    "gradient updates, which cem does not take",  # without bfloat16, torch replaces the kernels
    "an environment (--env)",  # there is none to pass options to, or to test in
    "other_goal_share below 1",  # unused noise is drawn, which shifts the random stream
    "no object_model, or actuated episodes",  # likewise, for the action of a passive object
    "curiosity=icm and an encoder that learns",  # it scales the logged loss and Adam's moments
}
