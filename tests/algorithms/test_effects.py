"""No algorithm accepts a setting and then ignores it, and none refuses one that would act.

Each setting is changed where its conditions hold, and must change the run. Each condition is then
broken in turn: the flag must be refused, and the same value in a params.json must change nothing.
Last, settings are changed in modes that run other code, where a condition may be undeclared.
"""

import json
import re
from dataclasses import fields
from itertools import count

import pytest
from runs import DATA, known, params, policy_weights, record, rows, tiny, weights
from setting_changes import (
    ALWAYS_REFUSED,
    BREAKS,
    BRIEF,
    CHANGES,
    FIXED,
    MODES,
    OF_FILES,
    OWN_RUN,
    REFUSAL_ALONE,
    TESTED_ELSEWHERE,
    WITHOUT_EFFECT,
)

import mpirl
from mpirl import UsageError
from mpirl.algorithms import ALGORITHMS, find_algorithm
from mpirl.settings.conditions import conditions_of

IN_CI = "her"  # most of its settings are those of every algorithm with a replay buffer
# These run on the learner and the stage of others, so only the settings that they add are tried.
BUILT_ON = {
    "ddpg": ["her"],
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
# Settings that only one shared part reads, and the algorithm that tries them for all.
SHARED = dict.fromkeys(
    (
        *("replay_k", "moving_share", "other_goal_share", "frontier_share", "goal_noise"),
        *("prioritized_replay_alpha", "prioritized_replay_eps", "prioritized_replay_beta0"),
        *("prioritized_replay_beta_iters", "num_demo", "demo_priority_bonus", "progress_reward"),
    ),
    "her",
) | {s.name: "ppo" for s in fields(find_algorithm("ppo")[1]) if s.name.startswith("curiosity_")}

# These have learners of their own in the stage of `her`, which alone reads the settings below.
ON_THE_SAME_STAGE = {"sac", "xqc", "sac_v", "td3", "dqn"}
OF_THE_STAGE = {
    *("env_kwargs", "eval_env_kwargs", "n_test_rollouts", "max_test_steps", "info_keywords"),
    *("num_timesteps", "epoch_steps", "buffer_size", "cycle_steps", "updates_per_step"),
    *("norm_eps", "norm_clip", "clip_obs", "relative_goals", "observe_achieved_goal"),
}


class Runs:
    """Makes tiny runs, each of them once, and tells what came of them."""

    def __init__(self, root):
        self.root, self._numbers, self._folders, self._outcomes = root, count(), {}, {}

    def new_path(self, suffix=""):
        return self.root / f"{next(self._numbers)}{suffix}"

    def of_flags(self, alg, base, change=()):
        options = known(alg, BRIEF | base) | dict(change)
        return self._once((alg, options), lambda folder: tiny(folder, alg, **options))

    def of_params(self, stored, **flags):
        def train(folder):
            file = self.new_path(".json")
            file.write_text(json.dumps(stored))
            mpirl.train(config=file, log_path=folder, **flags)

        return self._once((stored, flags), train)

    def same(self, first, second):
        for folder in {first, second} - self._outcomes.keys():
            policy = folder / "policy_latest.pt"  # `test_with_polyak` changes nothing else
            acting = policy.exists() and policy_weights(policy).tobytes()
            self._outcomes[folder] = repr(rows(folder)), weights(folder).tobytes(), acting
        return self._outcomes[first] == self._outcomes[second]

    def _once(self, key, train):
        if repr(key) not in self._folders:
            train(folder := self.new_path())
            self._folders[repr(key)] = folder
        return self._folders[repr(key)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_LOG_FORMAT", "csv")
        yield Runs(tmp_path_factory.mktemp("effects"))


def names_of(alg):
    return [setting.name for setting in fields(find_algorithm(alg)[1])]


def cases(items_of):
    for alg in ALGORITHMS:
        if items := items_of(alg):
            marks = pytest.mark.slow if alg == IN_CI else pytest.mark.exhaustive
            yield pytest.param(alg, items, marks=marks, id=alg)


def change_of(name):
    """The options that change a setting, and those under which it has an effect."""
    if name in OF_FILES:
        value, base = OF_FILES[name]
        return {name: value}, base
    return CHANGES[name]


def names_to_change(alg):
    inherited = {name for base in BUILT_ON.get(alg, ()) for name in names_of(base)}
    if alg in ON_THE_SAME_STAGE:
        inherited |= OF_THE_STAGE
    own = (name for name in names_of(alg) if name not in inherited)
    return [name for name in own if name in CHANGES and SHARED.get(name, alg) == alg]


def test_every_setting_is_changed_here_or_in_a_test_of_its_own():
    changed = {name for alg in ALGORITHMS for name in names_to_change(alg)}
    assert {name for alg in ALGORITHMS for name in names_of(alg)} - changed == TESTED_ELSEWHERE


@pytest.mark.parametrize(("alg", "names"), [*cases(names_to_change)])
def test_every_setting_has_an_effect(alg, names, runs):
    ignored = set()
    for name in names:
        change, base = change_of(name)
        if name in ALWAYS_REFUSED.get(alg, ()):
            with pytest.raises(UsageError, match=r"has an effect only with|meta_run"):
                runs.of_flags(alg, {}, change)
        elif runs.same(runs.of_flags(alg, base, change), runs.of_flags(alg, base)):
            ignored.add(name)
    assert ignored == WITHOUT_EFFECT.get(alg, set())


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", MODES)
def test_in_another_mode_a_flag_has_an_effect_or_is_refused(mode, runs):
    alg, options, names = MODES[mode]
    ignored = set()
    for name in names or [*names_to_change(alg), *sorted(OF_THE_STAGE)]:
        change, base = change_of(name)
        unchanged = runs.of_flags(alg, base | options)
        try:
            if runs.same(runs.of_flags(alg, base | options, change), unchanged):
                ignored.add(name)
        except UsageError as refusal:
            if not re.match(f"{'|'.join(change)} has an effect only with", str(refusal)):
                raise
    assert not ignored


def declared(alg):
    """Pairs of a setting's name and the text of one of its conditions."""
    algorithm = find_algorithm(alg)[1]
    return [(s.name, c.text) for s in fields(algorithm) for c in conditions_of(algorithm, s)]


def breakable(alg):
    """Those pairs that `BREAKS` can break in this algorithm, and that it adds to its bases'."""
    inherited = {pair for base in BUILT_ON.get(alg, ()) for pair in declared(base)}
    if alg == "dynamics":  # whose hidden is always one number
        inherited.add(("layers", "one number for hidden"))
    names, fixed = set(names_of(alg)), FIXED.get(alg, ())
    return [
        (name, text)
        for name, text in declared(alg)
        if text in BREAKS and BREAKS[text].get("alg", alg) == alg and BREAKS[text].keys() <= names
        if (name, text) not in inherited and SHARED.get(name, alg) == alg and name not in fixed
    ]


def test_every_declared_condition_is_tried():
    tried = {pair for alg in ALGORITHMS for pair in breakable(alg)}
    assert {pair for alg in ALGORITHMS for pair in declared(alg)} == tried
    assert {text for _, text in tried} == BREAKS.keys()


@pytest.mark.parametrize(("alg", "pairs"), [*cases(breakable)])
def test_a_flag_is_refused_where_it_would_change_nothing(alg, pairs, runs):
    def with_files(options, folder):
        def file(value):
            if value == DATA:
                path = runs.root / f"episodes of {alg}.npz"
                return str(path if path.exists() else record(path, params(folder)["env"]))
            return str(folder) if value == OWN_RUN else value

        return {name: file(value) for name, value in options.items()}

    acting = []
    for name, text in pairs:
        change, base = change_of(name)
        folder = runs.of_flags(alg, base)
        broken = params(folder) | with_files(BREAKS[text], folder)
        if name == "load_path":
            folder = runs.of_flags("bc", {})
        (value,) = with_files(change, folder).values()
        with pytest.raises(UsageError, match=f"^{name} has an effect only with {re.escape(text)}$"):
            runs.of_params(broken, **{name: value})
        if name in OF_FILES or text in REFUSAL_ALONE:
            continue
        if not runs.same(runs.of_params(broken | {name: value}), runs.of_params(broken)):
            acting.append((name, text))
    assert not acting
