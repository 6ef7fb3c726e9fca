"""Implements `mpirl.train`, which sets up a training run from its options and carries it out."""

import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from mpirl import logger
from mpirl.config.files import has_live_normalizers, plain, write_params
from mpirl.config.resolver import SettingsResolver
from mpirl.engine.environments import EnvFactory, Environments
from mpirl.engine.job import Job
from mpirl.engine.network_checks import require_own_views
from mpirl.engine.stopwatch import Stopwatch
from mpirl.envs.boundary import Boundary, time_limit
from mpirl.envs.goals import for_hindsight
from mpirl.envs.images import find_images
from mpirl.envs.making import make_env
from mpirl.envs.process_state import float32_for_mpirl
from mpirl.envs.stepping import FlatEnv
from mpirl.errors import UsageError
from mpirl.memory import counting_memory, reserve_test_episodes
from mpirl.mpi import signals
from mpirl.mpi.children import shielding_children
from mpirl.mpi.faults import abort_on_error, shared, together
from mpirl.mpi.primitives import require_same
from mpirl.mpi.watchdog import Watchdog, extended_timeout
from mpirl.mpi.world import World, get_world
from mpirl.policy.policy import Policy
from mpirl.rollout.seeding import FIRST_INSTANCE, constructor_seed
from mpirl.settings import Settings
from mpirl.training.banner import banner
from mpirl.training.checkpoints import Checkpoints
from mpirl.training.folder import claimed, require_usable, set_results_aside
from mpirl.training.hardware import choose_backend, choose_device, choose_threads, gpu_memory
from mpirl.training.initial_state import load_first_state
from mpirl.training.logs import check_logs, logging_run
from mpirl.training.loop import BY_CALLBACK, Callback, EpochRow, Loop
from mpirl.training.playing import play
from mpirl.training.save_path import SavePath

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """A `Run` is the result of training, which `mpirl.train` returns on every rank."""

    path: Path  # the run folder
    policy: Policy  # the latest one; None for `dynamics`
    metrics: EpochRow  # the last row of the log
    finished: bool  # false if a signal, `max_seconds` or the callback stopped it; it can be resumed


def train(
    alg: str | type | None = None,
    env: str | Callable[..., Any] | None = None,
    *,
    callback: Callback | None = None,
    **settings: Any,
) -> Run:
    """Train an algorithm on an environment, with the command line's flags as keywords.

    Under MPI, call it on every rank. `callback` gets each row of the log, on every rank. If it
    returns true on any rank, the run stops.
    """
    named: dict[str, Any] = {
        name: value for name, value in (("alg", alg), ("env", env)) if value is not None
    }
    return train_from_options(named | settings, callback, time.monotonic())


def train_from_options(options: Mapping[str, Any], callback: Callback | None, began: float) -> Run:
    """Resolve the options into settings, claim the run folder and train. Collective.

    `began` is when the launch began, by `time.monotonic`; `max_seconds` counts from there.
    """
    with (
        signals.catching(),
        shielding_children(),
        float32_for_mpirl(),
        ExitStack() as cleanup,
        abort_on_error(),
    ):
        world = get_world()
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(choose_threads(world))
        with together(world):
            resolver = SettingsResolver.from_flags(options, world.size)
            check_logs(resolver["track"])
        require_same({name: resolver[name] for name in ("log_path", "stall_seconds")}, world)
        folder = resolver.path("log_path") or Path(logger.default_directory()).absolute()
        folder = world.broadcast_object(folder)
        _on_first_rank(world, lambda: cleanup.enter_context(claimed(folder)))
        with Watchdog(world, folder / "heartbeats", resolver["stall_seconds"]):
            job, resolver = _make_job(resolver, folder, world, cleanup)
            save_path = SavePath(folder, job.settings) if job.settings.save_path else None
            if save_path is not None:
                _on_first_rank(world, save_path.prepare)
            with together(world), counting_memory(world, gpu_memory(job.device, world)):
                reserve_test_episodes(job.settings.test_episodes, "n_test_rollouts")
                stages = job.settings.stages(job)
                if stages[-1].policy is not None:
                    require_own_views(stages[-1].policy, job.settings.alg)
            record_clip = None
            if job.settings.save_video_interval:
                record_clip = _on_first_rank(world, lambda: _clip_recorder(job, folder))
            loop = Loop(job, stages, folder, callback, began, after_cycle=record_clip)
            _open_run(loop, resolver, cleanup)
            if world.rank == 0:
                logger.log(banner(loop))
            if record_clip is not None:
                record_clip(loop)  # of the policy before this launch has trained it
            _train(loop, save_path)
        if job.settings.play and loop.finished and loop.policy and world.rank == 0:
            play(job, loop.policy)
        if loop.policy is not None:
            loop.policy.reset()  # it remembers the last test task, which its file does not
        return Run(folder, cast(Policy, loop.policy), loop.row, loop.finished)


def _make_job(
    resolver: SettingsResolver, folder: Path, world: World, cleanup: ExitStack
) -> tuple[Job, SettingsResolver]:
    """Set up what training needs: device, backend, environment and final settings. Collective.

    The resolver that it returns knows the task too.
    """
    with together(world):
        device = choose_device(resolver["device"], world)
        seed = constructor_seed(resolver["seed"], FIRST_INSTANCE)
        is_live = resolver["resume"] and has_live_normalizers(folder)
        made = make_env(
            resolver["env"],
            resolver["env_kwargs"],
            seed,
            live_normalizers=is_live,
            fast_simulator=resolver["fast_simulator"],
            action_masks=resolver["action_masks"],
        )
        env = FlatEnv(cleanup.enter_context(made), FIRST_INSTANCE)
        if "replay_strategy" in resolver.values.options and resolver["replay_strategy"] != "none":
            env = for_hindsight(env)
        of_task = resolver.measure_task(env)
    of_task = world.broadcast_object(of_task)  # a real robot would show each rank another
    with together(world):
        resolver = resolver.with_task(of_task).with_time_limit(partial(time_limit, made))
        settings = replace(resolver.settings(), log_path=str(folder))
        env = env.with_origin(getattr(settings, "observation_origin", None))
        notes = resolver.notes(settings) + _notes_on_spaces(settings, made, env)
        settings = _normalizing_in_place_of_wrappers(settings, made, notes)
    spaces = {"observation space": env.layout.describe(), "action space": env.actions.describe()}
    require_same(plain(settings) | spaces, world)
    _on_first_rank(world, lambda: require_usable(folder, settings))
    has_checkpoint = settings.resume and Checkpoints(folder, world).exist()
    backend = choose_backend(settings.kernels, settings.precision, device, world)
    backend = replace(backend, capture=settings.capture)
    if backend.isa and torch.get_num_threads() > 1:
        notes.append("the kernels use one core per rank: start more ranks to use the others")
    with together(world):
        hosted = world.share(settings.workers)
        envs = Environments.of(EnvFactory(settings, env, len(hosted), cleanup, notes, is_live))
        job = Job(settings, world, device, backend, envs, Stopwatch(world), notes, has_checkpoint)
        resolver.require_effects(settings, job)
    return job, resolver


def _notes_on_spaces(settings: Settings, made: Boundary, env: FlatEnv) -> list[str]:
    """Return lines for the banner on an action mask, a team, and images that get no encoder."""
    notes = [f"actions keep to the mask in {made.masks.source}"] if made.masks else []
    if made.overlooked_mask:
        notes.append(
            f"{made.overlooked_mask} is not read as an action mask, so any action may be taken; "
            "a method action_masks() would be"
        )
    if agents := env.actions.agents:
        notes.append(f"the {len(agents)} agents are one team, whose reward is the mean of theirs")
    if "encoder" not in vars(settings) and find_images(made, env.layout):
        notes.append(f"{settings.alg} has no convolutions, so it reads images as flat vectors")
    return notes


def _normalizing_in_place_of_wrappers(
    settings: Settings, env: Boundary, notes: list[str]
) -> Settings:
    """Return settings that turn on mpirl's normalization in place of normalizing wrappers.

    mpirl has switched those wrappers off, since their statistics cannot be saved.
    """
    needed: dict[str, Any] = {
        name: True for name in env.required_settings if name in vars(settings)
    }
    if env.required_settings:
        notes.append(
            "the environment's normalizing wrappers are off, since their statistics cannot be "
            f"saved; in their place: {', '.join(needed) or 'nothing, as this run needs none'}"
        )
    return replace(settings, **needed)


def _on_first_rank(world: World, action: Callable[[], T]) -> T | None:
    """Call `action` on rank 0 alone, and raise its refusal on all ranks. Collective.

    Return its result on rank 0, and None on the others.
    """
    result = None
    refusal = None
    if world.rank == 0:
        try:
            result = action()
        except UsageError as error:
            refusal = str(error)
        except OSError as error:
            refusal = f"cannot write to {error.filename}: {error.strerror}"
    if refusal := world.broadcast_object(refusal):
        raise shared(UsageError(refusal))
    return result


def _clip_recorder(job: Job, folder: Path) -> Callable[[Loop], None]:
    """Return a function that records a video clip of the policy whenever one is due."""
    from mpirl.training.clips import ClipRecorder  # few runs need the video libraries

    return ClipRecorder(job, folder).record_if_due


def _open_run(loop: Loop, resolver: SettingsResolver, cleanup: ExitStack) -> None:
    """Load the state that training starts from, then set up the run folder and logs. Collective.

    No file changes until that state has loaded.
    """
    world = loop.world
    folder = loop.folder
    logger_state = load_first_state(loop)
    if world.rank == 0:
        if logger_state is not None:
            loop.policies.write_current(loop.policy)
        elif aside := set_results_aside(folder):
            loop.job.notes.append(
                f"no checkpoint, so the run starts again; see {aside} for its log"
            )
        write_params(folder, loop.settings, world, resolver.values.num_env, resolver.measured)
    world.barrier()
    cleanup.enter_context(logging_run(loop.job, folder, logger_state, lambda: loop.finished))


def _train(loop: Loop, save_path: SavePath | None) -> None:
    """Run the training loop, write the final files and print how the run ended. Collective."""
    stopped_by = None if loop.finished else loop.run()
    is_over = stopped_by in (None, BY_CALLBACK)
    if save_path is not None and loop.policy is not None and is_over:
        _on_first_rank(loop.world, partial(save_path.save, loop.policy, loop.stages[-1].done))
    verdict = loop.record.verdict(loop.stage, loop.row) if loop.finished else None
    if loop.world.rank == 0:
        if loop.settings.save_plot and is_over:
            _draw_progress(loop)
        if verdict is not None:
            logger.log(verdict)
        logger.log(_closing_line(loop, stopped_by))
    loop.world.barrier()


def _closing_line(loop: Loop, stopped_by: str | None) -> str:
    """Return a run's last message: where the results are, or how to resume after an early stop."""
    if stopped_by is not None:
        return (
            f"stopped by {stopped_by} at step {loop.steps}; "
            f"continue with --log_path={shlex.quote(str(loop.folder))} --resume"
        )
    is_offline = loop.steps == 0 and loop.updates > 0
    work = f"{loop.updates} updates" if is_offline else f"{loop.steps} steps"
    result = "policies are" if loop.policy else "model is"
    return f"finished after {work}; the {result} in {loop.folder}"


def _draw_progress(loop: Loop) -> None:
    """Draw the run's learning curves. A failure is only a warning, since the run is saved."""
    with extended_timeout():  # matplotlib lists the fonts on its first use
        try:
            from mpirl.results.keys import STEPS, UPDATES
            from mpirl.results.run_figure import PICTURE, draw_run
            from mpirl.results.runs import find_runs

            run = find_runs([loop.folder])[0]
            draw_run(run, loop.folder / PICTURE, UPDATES if run.is_offline else STEPS)
        except Exception as error:
            logger.warn(f"drew no progress.png: {error}")
