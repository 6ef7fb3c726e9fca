"""Reads each source of a run's settings once: defaults, preset, stored runs, files and flags.

Some sources are named by others: a flag names a dataset, whose environment selects the preset. So
they are read in the order of that dependence. Which of them wins is up to `final_values.py`.
"""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, replace
from itertools import permutations
from pathlib import Path
from typing import Any

from mpirl.algorithms import find_algorithm, origin_of
from mpirl.config.aliases import IMPLIED_CYCLE, Alias, aliases_of
from mpirl.config.files import PARAMS, read_config
from mpirl.config.final_values import FinalValues, SourceLayers, merge_layers
from mpirl.config.options import OptionValue, Overrides, check_options, check_path
from mpirl.config.presets import BY_KIND, Preset, find_preset, presets_of
from mpirl.config.presets.growth import UPDATE_SIZES, grown
from mpirl.config.stored_runs import ParamsFile, earlier_run, params_as_config
from mpirl.config.variants import applicable_options, defaults_chosen_by_user
from mpirl.datasets.files import read_header
from mpirl.envs.making import env_name
from mpirl.errors import UsageError
from mpirl.policy.loading import StoredPolicy
from mpirl.settings import STAND_IN, Settings, default_of

ORIGIN = "observation_origin"


@dataclass(frozen=True)
class Sources:
    """The algorithm of a launch, and the settings from each source: flags, files and preset."""

    algorithm: type[Settings]
    aliases: dict[str, Alias]
    layers: SourceLayers
    notes: list[str]  # for the banner
    is_new_task: bool  # false if a stored run holds what was measured on this task
    measured_before: list[str]  # the names of the settings that a stored run derived from it
    recipes: set[str]  # the presets among which the kind of task chooses, if nothing else does


def read_sources(
    flags: Mapping[str, Any], ranks: int, directory: Path, of_task: Mapping[str, Any]
) -> Sources:
    """Read and check the flags, and every file and preset that they lead to.

    `of_task` holds the settings that were derived from the task, once it has been made.
    """
    if flags.get("preset", "") is None:  # which leaves the choice open, unlike "none"
        flags = {name: value for name, value in flags.items() if name != "preset"}
    config, config_run = _read_config_flag(flags)
    asked = {**(config_run.options if config_run else config), **flags}
    earlier = earlier_run(asked)
    if asked.get("alg") == "trpo_mpi":
        flags, config = _with_total_budget(flags), _with_total_budget(config)
    earlier_alg = earlier.options.get("alg", Settings.alg) if earlier else Settings.alg
    alg, algorithm = find_algorithm(asked.get("alg", earlier_alg))
    aliases = aliases_of(algorithm)

    def values_of(layers: SourceLayers) -> FinalValues:
        return FinalValues(merge_layers(layers), aliases, ranks, directory)

    if earlier:
        earlier = earlier.for_algorithm(alg, aliases)
    runs = [run for run in (earlier, config_run) if run]
    stored_run: Overrides = {}
    for run in runs:
        stored_run |= run.layer(algorithm, aliases)
    is_new_task = not any(run.has_task_of(asked) for run in runs)
    measured_before = [name for run in runs for name in run.options.get("measured", ())]
    if is_new_task:
        # The recipe stays, as all its values do. So does an origin, unless the new task needs one.
        stale = {*measured_before} - {ORIGIN} | {ORIGIN} & of_task.keys()
        stored_run = {name: option for name, option in stored_run.items() if name not in stale}
        measured_before = [name for name in measured_before if name not in stale]
    notes = [note for run in runs for note in run.notes(algorithm, aliases)]

    layers = SourceLayers(
        config_file=check_options(config, aliases, str(flags.get("config"))),
        flags=check_options({**flags, "alg": alg}, aliases),
        stored_run=stored_run,
        defaults=_defaults(algorithm, aliases, ranks),
        task=check_options(of_task, aliases),
    )
    chosen = layers.stored_run | layers.typed_by_user
    layers = replace(
        layers,
        named_run={} if earlier else _named_run(algorithm, values_of(layers)),
        dataset=_dataset_task(algorithm, values_of(layers), chosen),
        implied_cycle=_implied_cycle(layers.typed_by_user, aliases),
    )

    values = values_of(layers)
    origin = origin_of(algorithm)
    preset, recipe, growth, needs = _preset(origin or alg, values, alg, runs)
    if needs in values.options and values[needs] is None:
        raise UsageError(f"the preset {preset} needs --{needs}")
    layers = replace(layers, preset_name=check_options({"preset": preset}, aliases))
    own_defaults = defaults_chosen_by_user(algorithm, origin) if origin else set()
    is_open = values["preset"] is None and preset == "none"
    recipes = presets_of(origin or alg).keys() & BY_KIND if is_open else set()
    if origin and recipe:
        grown_values = grown(recipe, growth, values["workers"]) if values["grow_preset"] else {}
        if grown_values and not UPDATE_SIZES & {*layers.typed_by_user, *own_defaults}:
            recipe |= grown_values
            notes.append(
                f"the preset takes fewer and larger updates for {values['workers']} workers; "
                "--grow_preset=false keeps those of one worker"
            )
        recipe |= _room_for_typed_share(recipe, layers.typed_by_user)
        whole = check_options(recipe, aliases_of(find_algorithm(origin)[1]), f"preset {preset}")
        applicable = applicable_options(whole, algorithm)
        if lacking := [name for name in whole if name not in applicable]:
            notes.append(f"the preset's {', '.join(lacking)} cannot be set in {alg}")
        layers = replace(layers, preset=applicable)
    users_own = sorted(own_defaults & {*layers.preset, *layers.task})
    layers = replace(
        layers,
        variant_defaults={name: layers.defaults[name] for name in users_own},
        implied_units=_implied_units(algorithm, layers, own_defaults, aliases),
    )
    if not earlier:
        layers = replace(layers, loaded_policy=_loaded_policy(values_of(layers)))
    return Sources(algorithm, aliases, layers, notes, is_new_task, measured_before, recipes)


def _room_for_typed_share(recipe: Mapping[str, Any], typed: Overrides) -> dict[str, float]:
    """Return a preset's share of a hindsight batch, cut to what the user's other share leaves."""
    return {
        name: min(recipe[name], round(1 - typed[other].value, 12))
        for name, other in permutations(("moving_share", "frontier_share"))
        if name in recipe and other in typed
    }


def _implied_units(
    algorithm: type[Settings],
    layers: SourceLayers,
    own_defaults: set[str],
    aliases: dict[str, Alias],
) -> Overrides:
    """Turn the normalization of rewards off if a value in their own units is given."""
    if "normalize_rewards" not in aliases or "normalize_rewards" in {*own_defaults, *layers.preset}:
        return {}
    given = layers.typed_by_user
    if stored := layers.stored_run:  # which has settled the matter for its own values
        given = {k: v for k, v in given.items() if k not in stored or stored[k].value != v.value}
    else:
        given = {name: layers.defaults[name] for name in own_defaults} | layers.preset | given
    for name in (each.name for each in fields(algorithm) if each.metadata.get("in_reward_units")):
        if name in given and given[name].value is not None:
            return check_options({"normalize_rewards": False}, aliases)
    return {}


def _preset(origin: str, values: FinalValues, alg: str, runs: list[ParamsFile]) -> Preset:
    """Return the run's preset. It is empty where a stored run holds the values that it had then.

    So a setting that is newer than that run keeps its default, and the preset need not exist today.
    """
    name = values["preset"]
    if not any(run.was_made_with(alg, name) for run in runs):
        found = find_preset(origin, env_name(values["env"]), name)
        name = found.name
        if not any(run.was_made_with(alg, name) for run in runs):
            return found
    return Preset(name, {}, {})


def _read_config_flag(flags: Mapping[str, Any]) -> tuple[dict[str, Any], ParamsFile | None]:
    """Read the --config file: either settings that the user wrote, or a run's params.json."""
    if flags.get("config") is None:
        return {}, None
    path = check_path("config", flags["config"])
    options = read_config(path)
    if "format_version" in options:
        return {}, params_as_config(path, options)
    return options, None


def _with_total_budget(options: Mapping[str, Any]) -> dict[str, Any]:
    """Read num_timesteps as the total over all ranks, as baselines does for trpo_mpi alone."""
    if "total_timesteps" in options:
        return dict(options)
    return {
        "total_timesteps" if name == "num_timesteps" else name: value
        for name, value in options.items()
    }


def _defaults(algorithm: type[Settings], aliases: dict[str, Alias], ranks: int) -> Overrides:
    layer: Overrides = {}
    for setting in fields(algorithm):
        default = default_of(setting)
        if isinstance(default, type(MISSING)):  # not `is`, since `mpirl.launch` copies the sentinel
            raise UsageError(f"the algorithm's setting {setting.name} needs a default")
        alias = aliases[setting.metadata.get("total") or setting.name]
        layer[setting.name] = OptionValue(alias, default)
    return layer | {"workers": OptionValue(aliases["workers"], ranks)}


def _implied_cycle(typed: Overrides, aliases: dict[str, Alias]) -> Overrides:
    """Return baselines' length of a training cycle, if a flag such as n_batches needs it."""
    layer: Overrides = {}
    for option in typed.values():
        layer |= check_options(IMPLIED_CYCLE.get(option.alias.name, {}), aliases)
    return layer


def _named_run(algorithm: type[Settings], values: FinalValues) -> Overrides:
    """Return the settings inherited from an earlier run that a flag such as --meta_run names.

    `RunOf` declares which settings those are.
    """
    layer: Overrides = {}
    for setting in fields(algorithm):
        run_of = setting.metadata.get("run_of")
        if run_of and (path := values.path(setting.name)):
            params = read_config(path / PARAMS)
            if params.get("alg") != run_of.alg:
                raise UsageError(
                    f"{setting.name} needs a run of {run_of.alg}, "
                    f"but {path} is one of {params.get('alg')}"
                )
            layer |= check_options(
                {name: params.get(name) for name in run_of.inherits}, values.aliases
            )
    return layer


def _dataset_task(algorithm: type[Settings], values: FinalValues, chosen: Overrides) -> Overrides:
    """Return the environment settings that a run takes from its dataset or demonstration file.

    Those that the user or a stored run has `chosen` are left alone.

    Offline training without an environment gets a stand-in that has the dataset's spaces.
    """
    dataset = values.path("dataset") if "dataset" in values.options else None
    demo_file = values.path("demo_file") if "demo_file" in values.options else None
    path = dataset or demo_file
    if path is None or ("env" in chosen and chosen["env"].value != "none"):
        return {}
    header = read_header(path)
    task: dict[str, Any] = {}
    if header["env"] and "env" not in chosen and algorithm.has_policy:
        task["env"] = header["env"]
        if "env_kwargs" not in chosen:
            task["env_kwargs"] = header["env_kwargs"]
            if header["eval_env_kwargs"] and "eval_env_kwargs" not in chosen:
                task["eval_env_kwargs"] = header["eval_env_kwargs"]
    elif dataset:
        task = {
            "env": STAND_IN,
            "env_kwargs": {"path": str(dataset)},
            "n_test_rollouts": 0,
            "max_test_steps": 1,
        }
    return check_options(task, values.aliases)


def _loaded_policy(values: FinalValues) -> Overrides:
    """Return the network sizes and the input scaling of the policy that --load_path names."""
    path = values.path("load_path")
    if path is None:
        return {}
    described = StoredPolicy(path).settings()
    known = {name: value for name, value in described.items() if name in values.options}
    return check_options(known, values.aliases)
