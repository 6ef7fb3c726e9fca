"""Videos and the terminal. tests/playback/test_keyboard.py has the window."""

import json
import os
import re
import sys
from ctypes.util import find_library

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence
from runs import assert_same_run, tiny, tiny_command

from mpirl import UsageError
from mpirl.commands import eval as evaluate
from mpirl.commands import play
from mpirl.playback import video

LAMP = ["--random", "--env=drawn_envs:Lamp"]
CLIPS = {"alg": "td3", "env": "drawn_envs:Lamp", "workers": 2}


@pytest.fixture(autouse=True)
def without_a_display(tmp_path, monkeypatch):
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k not in hidden})
    monkeypatch.chdir(tmp_path)


def frames(path):
    with av.open(str(path)) as clip:
        return np.array([frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)])


def steps_shown(path):
    return [round(frame[100, 100, 0] / 20) for frame in frames(path)]


def test_an_mp4_holds_every_frame_at_the_environments_rate():
    play.main([*LAMP, "--video=deeper/a.mp4", "--episodes=2"])
    assert steps_shown("deeper/a.mp4") == [*range(7)] * 2
    with av.open("deeper/a.mp4") as clip:
        (stream,) = clip.streams.video
        assert (stream.average_rate, stream.codec.name) == (20, "h264")


@pytest.mark.parametrize(
    ("flags", "steps", "milliseconds"),
    [(["--frame_skip=4", "--fps=8"], [0, 4, 6], 380), (["--fps=100"], [0, 2, 4, 6], 80)],
)
def test_a_gif_skips_frames_and_keeps_time(flags, steps, milliseconds):
    play.main([*LAMP, "--video=a.gif", *flags])
    assert steps_shown("a.gif") == steps
    with Image.open("a.gif") as gif:
        assert sum(f.info["duration"] for f in ImageSequence.Iterator(gif)) == milliseconds


def test_max_steps_takes_the_place_of_the_time_limit(capsys):
    for flags, length in (([], 4), (["--max_steps=5"], 5)):
        play.main(["--random", "--env=drawn_envs:Lamp-v0", "--video=a.gif", *flags])
        assert f"{length} steps" in capsys.readouterr().out


def test_a_policy_plays_the_episodes_that_eval_scores(tmp_path, capsys):
    tiny(tmp_path, "td3", env="Pendulum-v1", total_timesteps=0, total_test_rollouts=0)
    capsys.readouterr()
    evaluate.main([".", "--episodes=2", "--max_steps=5", "--json"])
    scored = json.loads(capsys.readouterr().out)["returns"]
    play.main([".", "--episodes=2", "--max_steps=5", "--video=a.mp4"])
    played = re.findall(r"return (\S+),", capsys.readouterr().out)
    assert list(map(float, played)) == pytest.approx(scored, rel=1e-5)


def test_a_text_environment_plays_in_the_terminal_and_in_colour_in_a_video(capsys):
    lake = ["--random", "--env=FrozenLake-v1", "--max_steps=2"]
    play.main(lake)
    assert capsys.readouterr().out.count("HFFG") == 3
    play.main([*lake, '--env_kwargs={"render_mode": "ansi"}', "--video=a.gif"])
    first = frames("a.gif")[0].astype(int)
    assert 100 < (first[..., 0] - first[..., 2] > 100).sum() < 500  # the one red cell


@pytest.mark.skipif(not find_library("EGL"), reason="needs EGL (Debian: libegl1 libgl1-mesa-dri)")
@pytest.mark.slow
def test_mujoco_records_without_a_display_or_names_the_cure(mpirun):
    command = ["-m", "mpirl", "play", "--random", "--env=FetchReach-v4", "--video=a.mp4"]
    assert mpirun(None, *command, "--max_steps=2").stderr == ""
    recorded = frames("a.mp4")
    assert recorded[0].std() > 20 and (recorded[0] != recorded[2]).any()
    failed = mpirun(None, *command, env={"__EGL_VENDOR_LIBRARY_FILENAMES": "none.json"})
    assert failed.returncode == 2
    assert re.fullmatch("mpirl: MuJoCo cannot draw: install EGL .*\n", failed.stderr)
    np.testing.assert_array_equal(frames("a.mp4"), recorded)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env=Pendulum-v1"], "name a RUN"),
        (LAMP, "no display .* --video"),
        (["--keyboard", LAMP[1], "--video=a.gif"], "no display"),
        ([*LAMP, "--keyboard"], "not allowed with"),
        ([*LAMP, "--video=a.avi"], "use .mp4 or .gif"),
        ([*LAMP, "--video=a.mp4"], r"needs the extra mpirl\[video\]"),
        ([*LAMP, "--video=a.gif"], "holds at most 2 frames"),
        (["--random", "--env=toy_envs:Target", "--video=a.gif"], "cannot draw"),
    ],
)
def test_bad_input_leaves_no_file(flags, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.setattr(video, "MAX_GIF_PIXELS", 100_000)
    with pytest.raises(UsageError, match=message):
        play.main(flags)
    assert not os.listdir()


def test_training_records_clips_across_a_resume_and_is_unchanged(tmp_path):
    tiny(tmp_path / "plain", **CLIPS)
    for _ in range(4):
        tiny(
            tmp_path / "run",
            save_video_interval=30,
            save_video_length=8,
            resume=True,
            callback=bool,
            **CLIPS,
        )
    assert_same_run(tmp_path / "run", tmp_path / "plain")
    clips = sorted((tmp_path / "run/videos").iterdir())
    assert [clip.name for clip in clips] == [f"step-{steps:09d}.mp4" for steps in (0, 60, 120)]
    assert steps_shown(clips[-1]) == [1, 2, 3, 4, 5, 6, 1, 2]


def test_training_that_cannot_record_is_refused_at_once(tmp_path):
    with pytest.raises(UsageError, match="cannot draw"):
        tiny(tmp_path / "run", save_video_interval=10)
    assert not os.listdir()


@pytest.mark.slow
def test_a_clip_that_outlasts_the_stall_limit_is_no_stall(tmp_path, mpirun):
    slow = {"env_kwargs": {"slowness": 0.25}, "save_video_length": 28, "stall_seconds": 3}
    result = mpirun(2, *tiny_command(tmp_path, save_video_interval=1000, **CLIPS | slow))
    assert (result.returncode, result.stderr) == (0, "")
    assert len(frames(*(tmp_path / "videos").iterdir())) == 28


def test_a_policy_that_adapts_plays_all_episodes_of_one_task(capsys):
    play.main(
        [str(tiny("run", "pearl", env="mpirl/PointGoal-v0", preset="none").path), "--video=a.mp4"]
    )
    assert len(re.findall(r"episode \d: return", capsys.readouterr().out)) == 3
    shown = frames("a.mp4").astype(int)
    goals = (shown[..., 0] - shown[..., 2] > 40).astype(float)
    places = np.array([np.argwhere(goal).mean(axis=0) for goal in goals])
    assert len(shown) == 3 * 21 and np.ptp(places, axis=0).max() < 10
    assert np.abs(shown[0] - shown[21]).max() > 100  # it starts elsewhere
