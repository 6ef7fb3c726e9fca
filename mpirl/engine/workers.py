"""Makes the workers of an MPI rank, each with its own environment, generator and storage."""

from collections.abc import Callable, Sequence

from mpirl.engine.job import Job
from mpirl.engine.rewards import RewardShaper
from mpirl.envs.making import env_name
from mpirl.envs.stepping import Options
from mpirl.rollout.collector import Collector
from mpirl.rollout.episode_log import EpisodeLog
from mpirl.rollout.seeding import SeedDomain, seeded_rng
from mpirl.rollout.vector_collector import VectorCollector
from mpirl.rollout.worker import E, Worker


def make_collector(
    job: Job,
    make_experience: Callable[[int], E],
    choose_options: Callable[[Worker[E]], Options] | None = None,
    shapers: Sequence[RewardShaper] = (),
) -> Collector[E]:
    """Give each hosted worker an environment, a random generator, a log and a place for its steps.

    `make_experience` makes that place from the worker's index. `choose_options` gives the options
    for the `reset` of a worker's next episode. With those, each worker needs an environment of its
    own, also where the task comes as a vector environment.
    """
    settings, workers = job.settings, []
    vector_env = None if choose_options else job.envs.make_vector(job.hosted)
    make_env = job.env.renamed if vector_env else job.envs.make_for_training
    envs = [make_env(f"worker {index}") for index in job.hosted]
    shares_simulator = not vector_env and job.envs.tests_share_simulator_with(envs)
    for index, env in zip(job.hosted, envs, strict=True):
        log = EpisodeLog(
            env_name(settings.env), env.actions.size, settings.info_keywords, job.prefix
        )
        job.envs.factory.cleanup.callback(log.close)
        shaper_state = {}
        for shaper in shapers:
            shaper_state.update(shaper.worker_state(index))
        worker = Worker(
            index,
            make_experience(index),
            seeded_rng(settings.seed, SeedDomain.WORKER, index),
            shaper_state,
            env=env,
            log=log,
            choose_options=choose_options or (lambda _: None),
            shares_simulator=shares_simulator,
        )
        workers.append(worker)
    return VectorCollector(workers, vector_env, job.world) if vector_env else Collector(workers)
