"""Watch or record a policy, or drive an environment by hand."""

from mpirl.commands.parser import Parser, number, user_path
from mpirl.commands.policy_flags import (
    ABOUT_RUN,
    Task,
    add_run_argument,
    add_task_flags,
    require_fit,
)
from mpirl.errors import UsageError

_DESCRIPTION = f"""\
{__doc__}

  mpirl play runs/a                             in a window
  mpirl play runs/a --video=clip.mp4            needs no display; or clip.gif
  mpirl play --random --env=Ant-v5
  mpirl play --keyboard --env=FetchPush-v4      the window lists the keys

{ABOUT_RUN}
In the window, p pauses, n takes one step, r restarts and Escape quits. Without a display, a text
environment plays in the terminal."""


def main(arguments: list[str]) -> int:
    asked = _parser().parse_args(arguments)
    if asked.run is None and not (asked.env and (asked.random or asked.keyboard)):
        raise UsageError("name a RUN to play, or an --env with --random or --keyboard")
    from mpirl.envs.stepping import FlatEnv
    from mpirl.playback.rendering import has_display, make_drawing_env
    from mpirl.playback.show import Show
    from mpirl.playback.video import check_video

    if asked.video:
        check_video(asked.video)
    policy = None
    if not (asked.random or asked.keyboard):
        from mpirl.policy.loading import load_policy

        policy = load_policy(asked.run)
    task = Task.of(asked)
    in_terminal = not (asked.video or asked.keyboard or has_display())
    with make_drawing_env(task.env, task.make, prefer_text=in_terminal) as env:
        show = Show(
            env=env,
            name=task.env,
            seed=asked.seed,
            episodes=asked.episodes,
            max_steps=task.max_steps,
            fps=asked.fps,
            frame_skip=asked.frame_skip,
            video=asked.video,
        )
        if asked.keyboard:
            show.drive_by_hand()
        elif policy is None:
            env.action_space.seed(asked.seed)
            show.play(lambda _: env.action_space.sample())
        else:
            require_fit(policy, FlatEnv(env, task.env), task.env)
            show.play(policy)
    if asked.video:
        print(f"wrote {asked.video}")
    return 0


def _parser() -> Parser:
    parser = Parser("play", _DESCRIPTION)
    add_run_argument(parser, nargs="?")
    driver = parser.add_mutually_exclusive_group()
    driver.add_argument("--random", action="store_true", help="act at random")
    driver.add_argument("--keyboard", action="store_true", help="act by hand, with no time limit")
    add = parser.add_argument
    add("--video", type=user_path, metavar="FILE", help="record to an .mp4 or a .gif")
    add(
        "--episodes",
        type=number(int, 1, 10**6),
        metavar="N",
        help="by default one, or all in which a policy adapts; in a window until you quit",
    )
    add_task_flags(parser)
    add("--fps", type=number(float, 1, 1000), help="frames a second; by default the environment's")
    add(
        "--frame_skip",
        type=number(int, 1, 1000),
        default=1,
        metavar="N",
        help="take N steps for each frame",
    )
    return parser
