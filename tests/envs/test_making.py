import pytest
from runs import episodes, params, tiny
from toy_envs import Target

from mpirl import UsageError
from mpirl.envs.boundary import time_limit
from mpirl.envs.making import make_env


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("Pendulum-v1", 200),
        ("toy_envs:PointGoal-v0", 20),
        ("toy_envs:Target", None),
        ("old_gym_envs:FourTuple-v0", 10),
        ("old_gym_envs:FiveTuple-v0", 10),
        ("old_gym_envs:FourTuple", None),
    ],
)
def test_every_way_of_naming_gives_a_seedable_gymnasium_environment(name, limit):
    env = make_env(name, {})
    assert time_limit(env) == limit
    assert repr(env.reset(seed=3)) == repr(env.reset(seed=3))
    assert len(env.step(env.action_space.sample())) == 5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("FetchPush-v1", "current version, FetchPush-v4"),
        ("FetchPush-v3", "current version, FetchPush-v4"),
        ("HalfCheetah-v2", "current version, HalfCheetah-v5"),
        ("Pendulum-v0", "current version, Pendulum-v1"),
        ("FetchRaech-v4", "did you mean FetchReach-v4"),
        ("no_such_module:Thing-v0", "No module named 'no_such_module'"),
        ("toy_envs:nothing", "returned NoneType"),
        ("toy_envs:Counter", "missing 1 required positional argument"),
    ],
)
def test_a_bad_name_gets_its_cause(name, message):
    with pytest.raises(UsageError, match=message):
        make_env(name, {})


def test_an_old_gym_id_keeps_its_own_wrappers():
    env = make_env("old_gym_envs:Fined-v0", {})
    env.reset(seed=0)
    assert env.step(env.action_space.sample())[1] == -7


def test_train_takes_a_callable_with_arguments(tmp_path):
    tiny(tmp_path, "td3", env=Target, env_kwargs={"length": 72})
    assert [length for _, length in episodes(tmp_path)[0]] == ["72", "72"]
    assert params(tmp_path)["env"] == "toy_envs:Target"


def test_workers_cannot_share_one_instance(tmp_path):
    env = Target()
    for source in (env, lambda: env):
        with pytest.raises(UsageError, match="new environment"):
            tiny(tmp_path, "td3", env=source, workers=2)


@pytest.mark.parametrize("name", ["PretzelFold-v1", "PretzelBakeDense-v3"])
def test_an_unknown_id_names_the_installed_module_that_registers_it(name, tmp_path, monkeypatch):
    source = 'register("PretzelFold-v1")\nregister(f"Pretzel{task}-v3")\nraise SystemExit'
    files = {
        "pretzel_gym/__init__.py": source,
        "pretzel_gym-1.dist-info/METADATA": "Name: pretzel-gym\nRequires-Dist: gymnasium>=1\n",
        "pretzel_gym-1.dist-info/RECORD": "pretzel_gym/__init__.py,,\n",
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=f"try --env=pretzel_gym:{name}"):
        make_env(name, {})
