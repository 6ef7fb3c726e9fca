"""Watch or record a policy, or drive an environment by hand."""

from mpirl.commands.parser import Parser, number, user_path
from mpirl.commands.policy_flags import (
    ABOUT_RUN,
    Task,
    add_consent_flag,
    add_run_argument,
    add_task_flags,
    load_named_policy,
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
    """Run `mpirl play` with these command-line arguments, and return the exit status."""
    args = _parser().parse_args(arguments)
    if args.run is None and not (args.env and (args.random or args.keyboard)):
        raise UsageError("name a RUN to play, or an --env with --random or --keyboard")
    from mpirl.envs.stepping import FlatEnv
    from mpirl.playback.rendering import has_display, make_drawing_env
    from mpirl.playback.show import Show
    from mpirl.playback.video import check_video

    if args.video:
        check_video(args.video)
    policy = None
    if not (args.random or args.keyboard):
        policy = load_named_policy(args)
    task = Task.of(args).for_policy(policy)
    in_terminal = not (args.video or args.keyboard or has_display())
    with make_drawing_env(task.env, task.make, prefer_text=in_terminal) as env:
        show = Show(
            env=env,
            name=task.env,
            seed=args.seed,
            episodes=args.episodes,
            max_steps=task.max_steps,
            fps=args.fps,
            frame_skip=args.frame_skip,
            video=args.video,
        )
        if args.keyboard:
            show.drive_by_hand()
        elif policy is None:
            env.action_space.seed(args.seed)
            show.play(lambda _: env.get_wrapper_attr("sample_action")())
        else:
            require_fit(policy, FlatEnv(env, task.env), task.env)
            show.play(policy)
    if args.video:
        print(f"wrote {args.video}")
    return 0


def _parser() -> Parser:
    parser = Parser("play", _DESCRIPTION)
    add_run_argument(parser, nargs="?")
    driver = parser.add_mutually_exclusive_group()
    driver.add_argument(
        "--random", action="store_true", help="take random actions, in place of a policy's"
    )
    driver.add_argument(
        "--keyboard",
        action="store_true",
        help="choose the actions yourself on the keyboard, with no time limit",
    )
    add = parser.add_argument
    add(
        "--video",
        type=user_path,
        metavar="FILE",
        help="record a video to this .mp4 or .gif file, in place of opening a window",
    )
    add(
        "--episodes",
        type=number(int, 1, 10**6),
        metavar="N",
        help="the number of episodes to play; by default a window plays until you quit, and a "
        "video has one episode, or as many as a meta-RL policy takes to adapt",
    )
    add_task_flags(parser)
    add_consent_flag(parser)
    add(
        "--fps",
        type=number(float, 1, 1000),
        help="the frames per second of the window or video; by default the environment's own",
    )
    add(
        "--frame_skip",
        type=number(int, 1, 1000),
        default=1,
        metavar="N",
        help="show a frame only after every N environment steps; by default 1",
    )
    return parser
