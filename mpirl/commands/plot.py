"""Draw the progress of one run, or the curves of many."""

from pathlib import Path

from mpirl.commands.parser import Parser, names, user_path
from mpirl.commands.run_flags import ABOUT_RUNS, add_run_flags

_DESCRIPTION = f"""\
{__doc__}

  mpirl plot runs/a                 return, success, losses and times, in runs/a/progress.png
  mpirl plot runs --x=seconds --output=figure.pdf

{ABOUT_RUNS}
A group's line is the interquartile mean of its seeds, and its band a 95% bootstrap interval."""
_MANY = Path("curves.png")


def main(arguments: list[str]) -> int:
    asked = _parser().parse_args(arguments)
    from mpirl.results.runs import SECONDS, STEPS, UPDATES, find_runs, shared_scores

    runs = find_runs(asked.runs)
    steps = UPDATES if all(run.is_offline for run in runs) else STEPS
    axis = {"steps": steps, "seconds": SECONDS}.get(asked.x, asked.x)
    keys = list(dict.fromkeys(asked.key))
    if len(runs) == 1 and not asked.by:
        from mpirl.results.run_figure import PICTURE, draw_run

        (run,) = runs
        beside = run.path / PICTURE if run.path.is_dir() else run.path.with_suffix(".png")
        output = asked.output or beside
        draw_run(run, output, axis, keys, asked.smooth)
    else:
        from mpirl.results.group_figure import draw_groups
        from mpirl.results.groups import group_runs

        if not keys:
            scores = shared_scores(runs)
            keys = [key for key in scores if key.startswith("test/")] or scores
        output = asked.output or _MANY
        draw_groups(group_runs(runs, asked.by), output, axis, keys, asked.smooth)
    print(f"wrote {output}")
    return 0


def _parser() -> Parser:
    parser = Parser("plot", _DESCRIPTION)
    add_run_flags(parser)
    add = parser.add_argument
    add(
        "--key",
        type=names,
        action="extend",
        default=[],
        metavar="KEY,...",
        help="the logged keys to draw, a panel each",
    )
    add("--x", default="steps", help="the axis: steps (the default), seconds or a logged key")
    add(
        "-o",
        "--output",
        type=user_path,
        metavar="FILE",
        help=f"a .png, .svg or .pdf; by default RUN/progress.png, or {_MANY} for many runs",
    )
    return parser
