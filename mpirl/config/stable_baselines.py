"""Tells someone who gives a setting under Stable-Baselines3's name what it is called in mpirl.

The names are not accepted as they are, since several count in other units here.
"""

from collections.abc import Container

# For each name: settings of mpirl, with any difference. The first that an algorithm has is meant.
COUNTERPARTS: dict[str, dict[str, str]] = {
    "learning_rate": {"lr": "", "vf_stepsize": ""},
    "n_envs": {"workers": ""},
    "n_steps": {"nsteps": "", "n_step": ""},
    "n_epochs": {"noptepochs": ""},
    "batch_size": {"minibatch_size": ""},
    "gae_lambda": {"lam": ""},
    "clip_range": {"cliprange": ""},
    "target_kl": {"max_kl": ""},
    "ent_coef": {"alpha": "which is learned unless given"},
    "log_std_init": {"initial_std": "which is no logarithm"},
    "net_arch": {"hidden": "as in hidden=[400,300]"},
    "policy_kwargs": {"hidden": "or network and encoder for modules of your own"},
    "features_extractor_class": {"encoder": "as in encoder=module:factory"},
    "lstm_hidden_size": {"memory_units": "with network=lstm"},
    "train_freq": {"cycle_steps": "the steps of a worker between two blocks of updates"},
    "gradient_steps": {"n_batches": "the updates after each cycle_steps steps"},
    "target_update_interval": {"target_interval": "which counts updates"},
    "target_policy_noise": {"target_noise": ""},
    "target_noise_clip": {"noise_clip": ""},
    "action_noise": {"noise_eps": "the standard deviation of Gaussian noise"},
    "replay_buffer_class": {"hindsight": "for HER"},
    "n_sampled_goal": {"replay_k": ""},
    "goal_selection_strategy": {"replay_strategy": ""},
    "eval_freq": {"epoch_steps": ""},
    "n_eval_episodes": {"total_test_rollouts": ""},
    "tensorboard_log": {"track": "as in track=tensorboard"},
    "max_grad_norm": {"grad_clip": "which clips each rank's gradient"},
}
# These have no counterpart in any algorithm, and a similar name would mislead.
_ABSENT = ("exploration_initial_eps", "use_sde", "sde_sample_freq", "clip_range_vf", "verbose")


def counterpart_hint(name: str, known: Container[str]) -> str | None:
    """Say what Stable-Baselines3's setting `name` is among the `known` ones, if it is one."""
    for ours, remark in COUNTERPARTS.get(name, {}).items():
        if ours in known:
            return f"Stable-Baselines3's {name} is {ours} here" + f", {remark}" * bool(remark)
    if name in COUNTERPARTS or name in _ABSENT:
        return f"this algorithm has nothing like Stable-Baselines3's {name}"
    return None
