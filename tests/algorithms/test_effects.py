"""No algorithm accepts a setting and then ignores it."""

from dataclasses import fields

import pytest
from runs import DATA, TINY_BESIDES, known, policy_weights, rows, tiny, weights

from mpirl import UsageError
from mpirl.algorithms import ALGORITHMS, find_algorithm

# For each setting that shapes the experiment: options that change it, and what it depends on.
HINDSIGHT, LEARNED_ALPHA = {"hindsight": True}, {"alpha": None}
DEMOS, PRIORITIZED = {"demo_file": DATA}, {"prioritized_replay": True}
MANY_TESTS = {"total_test_rollouts": 40}  # so that a poor policy meets some goals
EVEN = {"prioritized_replay": False}
CURIOUS, DENSE = {"curiosity": "icm"}, {"curiosity": "icm", "curiosity_encoder": "dense"}
CHANGES_WITH = [
    (HINDSIGHT | EVEN, {"moving_share": 0.5, "frontier_share": 0.5}),
    (DEMOS, {"num_demo": 2, "bc_loss": False, "q_filter": False}),
    (DEMOS, {"prm_loss_weight": 1, "aux_loss_weight": 1}),
    (DEMOS | EVEN, {"demo_share": 0.5}),
    (DEMOS | PRIORITIZED, {"demo_priority_bonus": 0.1}),
    (EVEN, PRIORITIZED),
    (PRIORITIZED, {"prioritized_replay_alpha": 1, "prioritized_replay_eps": 2}),
    (PRIORITIZED, {"prioritized_replay_beta0": 0.1, "prioritized_replay_beta_iters": 5}),
    ({"dataset": DATA}, {"bc_alpha": 0.5}),
    ({"task_parameters": 1}, {"task_mode": "remove"}),
    ({"task_parameters": 1, "task_mode": "scale"}, {"task_range": "0,5"}),
    ({"learn_bounds": True}, {"bound_quantile": 0.2}),
    ({"rnd_gate": True}, {"pred_th": 10, "gate_updates": 3}),
    ({"subgoals": "fixed"}, {"subgoal_steps": 2}),
    ({"env": "mpirl/PointPushTwo-v0"}, {"actors": "per_robot"}),
    ({"env": "mpirl/FetchStack2-v0", "preset": "none"}, {"critic_per_object": True}),
    ({"probe_success": 0}, {"total_probe_steps": 10}),
    ({"total_probe_steps": 6, "probe_success": 0.5}, {"probe_episodes": 1}),
    ({"env": "toy_envs:Catch"}, {"network": "mlp"}),
    ({"total_nsteps": 24}, {"lr_schedule": "constant"}),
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
    "n_test_rollouts": (MANY_TESTS, {}),
    "env_kwargs": ({"env_kwargs": {"speed": 0.3}}, MANY_TESTS),
    "eval_env_kwargs": ({"eval_env_kwargs": {"speed": 0.9}}, MANY_TESTS),
    "workers": ({"workers": 2}, MANY_TESTS),
    "double_q": ({"double_q": False}, {"lr": 0.1}),
    "batch_size": ({"total_batch_size": 19}, {}),
    "buffer_size": ({"total_buffer_size": 60}, {}),
    "start_steps": ({"total_start_steps": 40}, {}),
    "cycle_steps": ({"total_cycle_steps": 8}, {}),
    "updates_per_step": ({"total_updates_per_step": 0.3}, {}),
    "normalize_rewards": ({"normalize_rewards": True}, {"normalize_rewards": False} | HINDSIGHT),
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
BRIEF = {"total_epoch_steps": 600, "total_test_rollouts": 1}
# Files, presets and the task have tests of their own.
ELSEWHERE = {"alg", "preset", "env", "curiosity_load"}
# These are refused, since another stage or run has fixed them.
FIXED = {
    "pearl_finetune": {"hidden", "layers", "normalize_observations"}
    | {"norm_eps", "norm_clip", "clip_obs"},
}
WITHOUT_EFFECT = {
    "bc": {"info_keywords"},
    "dynamics": {
        "env_kwargs",
        "eval_env_kwargs",
        "info_keywords",
        "n_test_rollouts",
        "max_test_steps",
    },
    "cem": {"workers", "info_keywords"},
}
# Its members act in float32, but a CPU without bfloat16 then leaves them to torch.
DEPENDS_ON_THE_CPU = {"cem": {"precision"}}
# These run on the learner and the stage of others, so only the settings that they add are tried.
BUILT_ON = {
    "ddpg_bd": ["her"],
    "maddpg_r": ["maddpg"],
    "maddpg_rae": ["maddpg"],
    "maddpg_bd": ["maddpg", "ddpg_bd"],
    "follow_object": ["ddpg_bd"],
    "dqfd": ["dqn"],
    "icm": ["trpo"],
    "ppo_bd": ["ppo", "ddpg_bd"],
    "pearl_hierarchy": ["pearl"],
    "np_rl": ["sac"],
}


def own_settings(alg):
    inherited = {s.name for base in BUILT_ON.get(alg, ()) for s in fields(find_algorithm(base)[1])}
    return [s for s in fields(find_algorithm(alg)[1]) if s.name not in inherited]


def cases():
    """The slow tests try a setting on the first algorithm that has it."""
    tried = set()
    for alg in ALGORITHMS:
        for mark, repeated in ((pytest.mark.slow, False), (pytest.mark.exhaustive, True)):
            if settings := [s for s in own_settings(alg) if (s.name in tried) == repeated]:
                yield pytest.param(alg, settings, marks=mark, id=f"{alg}-{mark.name}")
        tried |= {setting.name for setting in own_settings(alg)}


@pytest.mark.parametrize(("alg", "settings"), [*cases()])
def test_every_setting_has_an_effect(alg, settings, tmp_path):
    outcomes = {}

    def outcome(options):
        if repr(options) not in outcomes:
            folder = tiny(tmp_path / str(len(outcomes)), alg, **known(alg, BRIEF | options)).path
            outcomes[repr(options)] = rows(folder), weights(folder).tolist(), described(folder)
        return outcomes[repr(options)]

    ignored = set()
    for setting in settings:
        about, name = setting.metadata, setting.name
        if name in CHANGES or not (about["free"] or about["path"] or name in ELSEWHERE):
            change, base = CHANGES[name]
            if name in ("n_test_rollouts", "eval_env_kwargs") and alg not in TINY_BESIDES:
                base = {"env": "toy_envs:RewardNeedsInfo-v0"}  # where no two returns are equal
            if name in FIXED.get(alg, ()):
                with pytest.raises(UsageError):
                    outcome(change)
            elif outcome(base | change) == outcome(base):
                ignored.add(name)
    expected = WITHOUT_EFFECT.get(alg, set()) & {setting.name for setting in settings}
    assert ignored - DEPENDS_ON_THE_CPU.get(alg, set()) == expected


def described(folder):
    """`test_with_polyak` changes the policy alone."""
    has_policy = (folder / "policy_latest.pt").exists()
    return has_policy and policy_weights(folder).tolist()
