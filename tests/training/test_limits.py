"""What is too large for memory, or nested too deeply, is refused in one line before any work."""

import json
import resource
import zipfile
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from runs import DATA, TINY, params, tiny

import mpirl
from mpirl.commands import eval as eval_command
from mpirl.config.files import read_config
from mpirl.config.nesting import MAX_NESTING
from mpirl.errors import UsageError
from mpirl.logger import monitor
from mpirl.memory import TooLargeError, counting_memory, node_memory, reserve
from mpirl.mpi.world import World
from mpirl.nets.mlp import MLP

MB = 10**6
WEIGHTS = "weights of a network"


@pytest.fixture
def small_node(monkeypatch):
    """A node of 100 MB, so that a size which is wrongly accepted does no harm."""
    monkeypatch.setattr("mpirl.memory.node_memory", lambda: 100 * MB)


@pytest.mark.parametrize(
    ("alg", "sizes", "cause"),
    [
        ("td3", {"hidden": 1024, "layers": 6}, WEIGHTS),
        ("sac", {"hidden": 1300}, WEIGHTS),  # each network would fit alone
        ("ppo", {"hidden": 4096}, WEIGHTS),
        ("icm", {"curiosity_hidden": 4096}, WEIGHTS),
        ("ddpg_bd", {"object_hidden": 4096}, WEIGHTS),
        ("follow_object", {"trajectory_hidden": 4096}, WEIGHTS),
        ("pearl", {"encoder_hidden": 4096}, WEIGHTS),
        ("np_rl", {"process_hidden": 4096}, WEIGHTS),
        ("her", {"total_batch_size": 10**6}, "--batch_size"),
        ("her", {"total_batch_size": 10**6, "workers": 100}, "--batch_size"),
        ("sac", {"total_batch_size": 20_000, "hidden": 512}, "--batch_size"),
        ("dqn", {"total_batch_size": 5000, "n_step": 1000}, "--n_step"),
        ("td3", {"total_batch_size": 10**6, "dataset": DATA}, "--batch_size"),
        ("bc", {"total_batch_size": 10**6}, "--batch_size"),
        ("dynamics", {"total_batch_size": 10**6}, "--batch_size"),
        ("maddpg_bd", {"total_object_batch_size": 10**9}, "batch size of the stage object"),
        ("ddpg_bd", {"total_object_timesteps": 10**12}, "steps of the stage object"),
        ("icm", {"total_curiosity_batch_size": 10**6}, "--curiosity_batch_size"),
        ("trpo", {"total_nsteps": 30_000, "hidden": 512}, "--nsteps"),
        ("pearl", {"meta_batch": 1000, "context_size": 1000}, "--context_size"),
        ("pearl", {"total_buffer_size": 10**12}, "--buffer_size"),
        ("pearl", {"prior_steps": 10**12}, "--prior_steps"),
        ("pearl_hierarchy", {"total_low_batch_size": 10**6}, "--low_batch_size"),
        ("np_rl", {"meta_batch": 1000, "context_size": 1000}, "--context_size"),
        ("cem", {"population": 10**5, "layers": 2}, "--population"),
        ("sac", {"total_test_rollouts": 10**12}, "test episodes"),
        ("follow_object", {"probe_episodes": 10**12}, "--probe_episodes"),
    ],
)
def test_a_size_that_memory_cannot_hold_is_refused(tmp_path, small_node, alg, sizes, cause):
    with pytest.raises(UsageError, match=f"(?=.*GB of memory).*{cause}"):
        tiny(tmp_path / "run", alg, **sizes)
    assert not (tmp_path / "run" / "params.json").exists()


def test_runs_that_fit_are_not_added_to_each_other(tmp_path, small_node):
    for name in ("first", "second"):
        assert tiny(tmp_path / name, "sac", total_buffer_size=10**6, total_timesteps=0).finished


@pytest.mark.parametrize(("workers", "copies"), [(None, 4), (8, 4), (24, 12), (9, 8)])
def test_a_node_holds_the_parts_of_all_its_ranks(small_node, workers, copies):
    two_nodes_of_four = SimpleNamespace(size=8, local_size=4)
    with counting_memory(two_nodes_of_four):
        reserve(100 * MB // copies, "the parts", workers=workers)
        with pytest.raises(TooLargeError, match="on a node that offers 0.1 GB"):
            reserve(10, "further parts")


def test_tensors_on_a_gpu_count_against_its_memory(small_node):
    with counting_memory(World(None), gpu_bytes=1000 * MB):
        reserve(900 * MB, "the batches", on_device=True)
        reserve(90 * MB, "the buffers")
        with pytest.raises(TooLargeError, match=r"beside 0.9 GB .* on a GPU that offers 1.0 GB"):
            reserve(200 * MB, "the weights", on_device=True)


def test_ulimit_counts_too():
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 200 * MB, hard))
    try:
        reserve(100 * MB, "the buffers")
        with pytest.raises(TooLargeError, match="that ulimit leaves 0.2 GB"):
            reserve(300 * MB, "the buffers")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def test_a_cgroup_above_the_job_limits_the_memory(tmp_path):
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/memory.max").write_text("5000\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    assert node_memory(tmp_path / "cgroup", tmp_path) == 5000


def test_weights_drawn_by_layer_equal_one_draw_of_all():
    sizes = [3, 7, 5, 2]
    fan_in = np.concatenate([np.full((i + 1) * o, i) for i, o in pairwise(sizes)])
    expected = np.random.default_rng(0).uniform(-1, 1, (2, len(fan_in))) / np.sqrt(fan_in)
    drawn = MLP(sizes, 2, np.random.default_rng(0)).flat.detach().numpy()
    np.testing.assert_array_equal(drawn, expected.astype(np.float32))


@pytest.fixture(scope="module")
def policy_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy") / "run"
    return tiny(folder, "np_rl", total_timesteps=0).path / "policy_latest.pt"


@pytest.mark.parametrize(
    "enlarge",
    [
        lambda policy: policy["network"].update(sizes=[2, 10**4, 10**4, 1]),
        lambda policy: policy["network"].update(sizes=[2, 10**200, 10**200, 1]),
        lambda policy: policy["network"].update(kind="q", dueling=False, image=[10**6, 8, 8]),
        lambda policy: policy["recall"].update(samples=10**7),
        lambda policy: policy["recall"]["seen"][0].update(shape=(10**7,)),
    ],
)
def test_a_policy_file_that_describes_too_much_is_refused(
    tmp_path, policy_file, small_node, enlarge
):
    content = torch.load(policy_file)
    enlarge(content)
    torch.save(content, tmp_path / "huge.pt")
    with pytest.raises(UsageError, match=r"huge\.pt.* GB of memory on a node that offers 0.1 GB$"):
        mpirl.load_policy(tmp_path / "huge.pt")


def test_eval_refuses_more_episodes_than_it_can_score(policy_file, small_node):
    with pytest.raises(UsageError, match="GB of memory .* lower --episodes"):
        eval_command.main([str(policy_file), "--episodes=1000000"])


def test_a_file_that_unpacks_to_too_much_is_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(2 * MB))
    monkeypatch.setattr("mpirl.memory.node_memory", lambda: MB)
    with pytest.raises(UsageError, match=r"packed\.pt.* GB of memory"):
        mpirl.load_policy(tmp_path / "packed.pt")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("dotted.toml", "env_kwargs." + "a." * 3000 + "a = 1"),
        ("quoted.toml", "env_kwargs = { " + "'a' . \"b\"." * 1500 + "a = 1 }"),
        ("header.toml", "[env_kwargs." + "a." * 3000 + "a]"),
        ("mixed.toml", "env_kwargs = " + "{a.a.a.a.a.a.a.a.a.a = " * 50 + "1" + "}" * 50),
        ("lists.toml", "env_kwargs.a = " + "[" * 3000 + "]" * 3000),
        ("some.json", '{"env_kwargs": ' + '{"a": ' * 400 + "1" + "}" * 401),
        ("many.json", "[" * 10**5),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_that_is_nested_too_deeply_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=f"{name} is nested too deeply"):
        read_config(tmp_path / name)


def nested(levels):
    return {"a": nested(levels - 1)} if levels else 1


def holding_itself():
    options = {}
    options["a"] = options["b"] = options
    return options


@pytest.mark.parametrize(
    "value",
    [nested(MAX_NESTING + 1), json.dumps(nested(500)), "[" * 10**5, holding_itself()],
    ids=["keyword", "flag", "unparsable flag", "circle"],
)
def test_a_value_that_is_nested_too_deeply_is_refused(tmp_path, value):
    with pytest.raises(UsageError, match="env_kwargs is nested too deeply"):
        tiny(tmp_path, env_kwargs=value)


def test_the_deepest_allowed_value_trains_and_resumes(tmp_path):
    def make(a):
        return mpirl.envs.making.make_env(TINY["env"], {})

    settings = {"env": make, "env_kwargs": nested(MAX_NESTING), "total_timesteps": 0}
    tiny(tmp_path, "sac", **settings)
    assert tiny(tmp_path, "sac", resume=True, **settings).finished
    assert params(tmp_path)["env_kwargs"] == nested(MAX_NESTING)


def test_workers_may_outnumber_the_files_that_can_be_open(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "MAX_KEPT_OPEN", 4)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # hundreds of them would be slow
    workers, (soft, hard) = 48, resource.getrlimit(resource.RLIMIT_NOFILE)
    settings = {"workers": workers, "total_start_steps": 10**6, "total_test_rollouts": 0}
    tiny(tmp_path, "sac", total_timesteps=0, **settings)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 24, hard))
    try:
        settings["total_timesteps"] = workers * 20
        assert tiny(tmp_path, "sac", resume=True, **settings).finished
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    lines = [len(file.read_text().splitlines()) for file in tmp_path.glob("*.monitor.csv")]
    assert len(lines) == workers
    assert min(lines) > 2  # the comment, the header and some episodes
