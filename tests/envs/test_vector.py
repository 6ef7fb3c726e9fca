"""Vector environments: the same transitions in every autoreset mode, and few calls and files."""

import gymnasium
import numpy as np
import pytest
from runs import assert_same_run, episodes, last_stage, params, rows, tiny, weights
from space_envs import Clocks, point, points

import mpirl
from mpirl import UsageError
from mpirl.commands import eval as eval_command

every_mode = pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])


@every_mode
@pytest.mark.parametrize(
    ("alg", "task"),
    [("her", {"ends": True, "radius": 0.5}), ("ppo", {"moves": "choice", "masks": "method"})],
)
def test_a_batch_of_environments_trains_as_separate_ones_do(alg, task, mode, tmp_path):
    settings = {"workers": 4, "total_timesteps": 240}
    if "masks" in task and mode == "SameStep":  # where a method cannot tell an episode's last mask
        task = task | {"masks": "info"}
    tiny(tmp_path / "apart", alg, env=point, env_kwargs=task, **settings)
    tiny(tmp_path / "batch", alg, env=points, env_kwargs=task | {"mode": mode}, **settings)
    np.testing.assert_array_equal(weights(tmp_path / "batch"), weights(tmp_path / "apart"))
    for ours, theirs in zip(rows(tmp_path / "batch"), rows(tmp_path / "apart"), strict=True):
        assert ours == pytest.approx(theirs)
    (shared,), apart = episodes(tmp_path / "batch"), episodes(tmp_path / "apart")
    assert sorted(shared) == sorted(episode for own in apart for episode in own)


@every_mode
def test_a_buffer_gets_only_true_transitions_and_all_that_are_counted(mode, tmp_path):
    task = {"env": Clocks, "env_kwargs": {"mode": mode}, "workers": 3, "total_buffer_size": 600}
    stage = last_stage(tmp_path, "td3", **task)
    buffers = [worker.experience.buffer for worker in stage.workers]
    assert 144 <= sum(map(len, buffers)) == rows(tmp_path)[-1]["total/steps"] < 147
    for buffer in buffers:
        ids = np.arange(len(buffer))
        stored = buffer.take(ids)
        (length, steps), terminated = stored["obs"].T, stored["terminated"][:, 0]
        np.testing.assert_array_equal(stored["next_obs"], stored["obs"] + [0, 1])
        np.testing.assert_array_equal(terminated, (steps + 1 == length) & (length % 2 == 0))
        np.testing.assert_array_equal(ids - buffer.episode_range(ids)[0], steps)
    lengths = [int(length) for _, length in episodes(tmp_path)[0]]
    assert set(lengths) == {1, 2, 3, 4} and 0 < rows(tmp_path)[-1]["train/success_rate"] < 1


def test_a_reset_step_enters_no_statistic_and_teaches_nothing(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "mpirl.algorithms.ppo.PPOLearner.improve",
        lambda _, rollout, __: seen.append(rollout.as_batch()),
    )
    stage = last_stage(tmp_path, "ppo", env=Clocks, workers=3, normalize_observations=False)
    is_reset = [batch.obs[:, 0] == batch.obs[:, 1] for batch in seen]
    assert 144 <= stage.steps == sum(int((~each).sum()) for each in is_reset) < 144 + 48
    assert stage.return_moments.count == stage.steps
    for batch, each in zip(seen, is_reset, strict=True):
        assert each.any() and not batch.advantage[each].any()
        assert (batch.target == batch.value)[each].all()
        assert batch.advantage[~each].std(correction=0).item() == pytest.approx(1, abs=1e-4)
    assert (
        last_stage(tmp_path / "b", "ppo", env=Clocks).normalizer.moments.count
        == rows(tmp_path / "b")[-1]["total/steps"]
    )


@pytest.mark.parametrize("alg", ["ppo", "sac"])
def test_without_seeds_a_resume_keeps_what_is_stored_and_says_so(alg, tmp_path):
    tiny(tmp_path, alg, env=Clocks, workers=3, callback=lambda row: row["epoch"] == 1)
    before = rows(tmp_path)
    assert mpirl.train(log_path=tmp_path, resume=True).finished
    assert rows(tmp_path)[:2] == before
    assert "this resume is not exact" in (tmp_path / "log.txt").read_text()
    assert eval_command.main([str(tmp_path), "--episodes=3"]) == 0


def test_many_workers_take_few_calls_files_and_tests(tmp_path):
    Clocks.calls, options = 0, {"mode": "SameStep"}
    settings = {"workers": 1024, "total_timesteps": 16_384, "noptepochs": 1, "save_plot": False}
    mpirl.train("ppo", Clocks, env_kwargs=options, log_path=tmp_path, **settings)
    assert Clocks.calls == params(tmp_path)["nsteps"] == 16
    assert params(tmp_path)["most_test_rollouts"] == 10
    assert len([*tmp_path.rglob("*")]) < 15


@pytest.mark.slow
def test_a_checkpoint_of_many_workers_resumes_exactly_and_on_other_ranks(tmp_path):
    settings = {"env": "space_envs:points", "workers": 40, "nsteps": 12, "total_timesteps": 1440}
    settings |= {
        "total_epoch_steps": 480,
        "total_test_rollouts": 1,
        "hidden": 8,
        "save_plot": False,
    }
    mpirl.train("ppo", log_path=tmp_path / "whole", noptepochs=1, **settings)
    for name in ("same", "other"):
        stop = {"callback": lambda row: row["epoch"] == 1, "noptepochs": 1}
        mpirl.train("ppo", log_path=tmp_path / name, **stop, **settings)
    mpirl.train(log_path=tmp_path / "same", resume=True)
    assert_same_run(tmp_path / "same", tmp_path / "whole")
    mpirl.launch(lambda: mpirl.train(log_path=tmp_path / "other", resume=True).finished, 2)
    np.testing.assert_allclose(weights(tmp_path / "other"), weights(tmp_path / "whole"), atol=2e-2)
    assert sum(map(len, episodes(tmp_path / "other"))) == 40


def undeclared(num_envs, mode, tells_final=True):
    env = Clocks(num_envs, mode)
    env.metadata, step = {}, env.step
    if not tells_final:
        env.step = lambda actions: (*step(actions)[:4], {})
    return env


def test_without_a_declared_mode_the_next_step_is_assumed_aloud(tmp_path):
    tiny(tmp_path, "ppo", env=undeclared, env_kwargs={"mode": "NextStep"}, workers=3)
    assert "declares no metadata['autoreset_mode']" in (tmp_path / "log.txt").read_text()


def normalized(num_envs):
    return gymnasium.wrappers.vector.NormalizeObservation(
        gymnasium.make_vec("Pendulum-v1", num_envs)
    )


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Clocks, {"mode": "Disabled", "obeys_mask": False}, "changes rows that are not in"),
        (Clocks, {"num_envs": 4}, "give it as --workers"),
        (lambda: Clocks(4), {}, "num_envs"),
        (lambda num_envs: Clocks(4), {}, "a gymnasium VectorEnv of num_envs"),
        (undeclared, {"mode": "SameStep"}, "does not reset a row in its next step"),
        (undeclared, {"mode": "SameStep", "tells_final": False}, "does not reset a row in its"),
        (normalized, {}, "take NormalizeObservation out"),
    ],
)
def test_a_vector_environment_that_does_not_fit_is_refused(env, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        tiny(tmp_path, "ppo", env=env, env_kwargs=options, workers=3)
