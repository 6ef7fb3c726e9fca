"""Real key events, sent by xdotool to a window on a virtual screen."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from ctypes.util import find_library
from itertools import dropwhile, groupby

import gymnasium
import numpy as np
import pytest
from drawn_envs import Lamp
from PIL import ImageGrab

from mpirl import UsageError
from mpirl.datasets.files import load_episodes
from mpirl.playback.keyboard import AxisKeys, JoystickKeys, keyboard_for


@pytest.fixture(scope="module")
def display():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("needs Debian's xvfb and xdotool")
    command = ["Xvfb", "-displayfd", "1", "-noreset", "-screen", "0", "1200x560x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield f":{server.stdout.readline().strip()}"
        server.terminate()


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def playing(display, *flags, verb="play"):
    """Yields a function that runs xdotool, and a list that gets the command's output at the end."""
    env = os.environ | {"DISPLAY": display, "SDL_VIDEODRIVER": "x11"}

    def xdotool(words):
        subprocess.run(["xdotool", *words.split()], env=env, check=True, timeout=60)

    command, lines = [sys.executable, "-m", "mpirl", verb, *flags], []
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as player:
        try:
            xdotool("search --sync --onlyvisible --class . windowfocus --sync")
            wait_for(lambda: np.ptp(ImageGrab.grab(xdisplay=display)) > 200)  # the panel's text
            yield xdotool, lines
            xdotool("key Escape")
            lines += player.communicate(timeout=30)[0].splitlines()
            assert player.returncode == 0
        finally:
            player.kill()


def lamp(diary, **kwargs):
    kwargs |= {"diary": str(diary), "length": None}
    return ["--keyboard", "--env=drawn_envs:Lamp-v0", f"--env_kwargs={json.dumps(kwargs)}"]


def events(diary):
    """From the first episode's reset on. Start-up resets too, to check and to look for masks."""
    noted = [json.loads(line) for line in diary.read_text().splitlines()]
    return ["reset", *dropwhile(lambda event: event == "reset", noted)]


def test_a_discrete_task_steps_once_for_each_tap(display, tmp_path):
    diary = tmp_path / "diary"
    flags = [*lamp(diary, choices=3), "--fps=4", "--frame_skip=2"]
    with playing(display, *flags) as (xdotool, lines):
        xdotool("key 2 0 9 p 1 p 1 r 0")
    assert events(diary) == ["reset", 3, 3, 1, 1, 2, 2, "reset", 1, 1]
    assert lines == ["episode 0: return 12, 6 steps", "episode 1: return 2, 2 steps"]


def test_what_is_played_by_hand_can_be_collected(display, tmp_path):
    flags = [tmp_path / "a.npz", *lamp(tmp_path / "diary", choices=3), "--episodes=5"]
    with playing(display, *flags, verb="collect") as (xdotool, _):
        xdotool("key 0 r 1")
        wait_for(lambda: events(tmp_path / "diary")[-2:] == ["reset", 2])
    episodes = load_episodes(tmp_path / "a.npz")
    assert episodes.actions.tolist() == [1, 2] and episodes.truncations.all()


def test_held_keys_move_a_box_in_real_time(display, tmp_path):
    diary = tmp_path / "diary"
    chords = [
        ("keydown Right", [3, 0]),
        ("keydown Down", [3, -1]),
        ("keyup Right", [0, -1]),
        ("keydown shift", [0, -0.2]),
        ("keyup Down keyup shift", [0, 0]),
    ]
    with playing(display, *lamp(diary), "--fps=50") as (xdotool, _):
        assert events(diary) == ["reset"]
        for keys, action in chords:
            xdotool(keys)
            wait_for(lambda action=action: events(diary)[-3:] == [action] * 3)
        xdotool("key p r")
        wait_for(lambda: events(diary)[-1] == "reset")
        xdotool("key Up n n")
    first = [event for event, _ in groupby(events(diary))][1:-2]
    assert first == [action for _, action in chords]
    assert events(diary)[-3:] == ["reset", [0, 0], [0, 0]]


@pytest.mark.slow
@pytest.mark.skipif(not find_library("EGL"), reason="needs EGL (Debian: libegl1 libgl1-mesa-dri)")
def test_the_fetch_gripper_is_seen_to_move(display):
    def scene():
        return np.array(ImageGrab.grab((180, 50, 700, 500), xdisplay=display), int)

    with playing(display, "--keyboard", "--env=FetchReachDense-v4") as (xdotool, lines):
        before = scene()
        xdotool("keydown w")
        wait_for(lambda: (abs(scene() - before) > 50).mean() > 0.01)
        xdotool("keyup w")
    assert re.fullmatch(r"episode 0: return -\S+, \d+ steps, no success", *lines)


def test_tab_reaches_the_further_dimensions_of_any_box():
    low, high = np.float32([[0.5] * 4, [-np.inf] * 4]), np.float32([[2] * 4, [np.inf] * 4])
    axes = AxisKeys(gymnasium.spaces.Box(low, high), [])
    assert axes.action({"left", "up"}, True).tolist() == [[0.5, 2, 0.5, 0.5], [0] * 4]
    axes.press("tab")
    assert axes.legend()[0] == ("left / right", "action 6  - / +")
    assert axes.action({"left", "up", "w"}, True).tolist() == [[0.5] * 4, [0, 0, -1, 1]]


def test_a_joystick_takes_the_fullest_action_that_the_game_has():
    joystick = JoystickKeys(["NOOP", "FIRE", "RIGHT", "LEFT", "RIGHTFIRE"])
    chords = [set(), {"left"}, {"right", "space"}, {"up", "right"}]
    assert [joystick.action(held, True) for held in chords] == [0, 3, 4, 2]


def test_too_many_choices_are_refused():
    with pytest.raises(UsageError, match="40 actions are more than the 33 keys"):
        keyboard_for(Lamp(choices=40))
