"""Draw the learning curves of one run, or compare those of many in one figure."""

from pathlib import Path

from mpirl.commands.parser import Parser, names, user_path
from mpirl.commands.run_flags import ABOUT_RUNS, add_run_flags
from mpirl.files import always, if_made_by_mpirl, require_writable

_DESCRIPTION = f"""\
{__doc__}

  mpirl plot runs/a                 return, success, losses and times, in runs/a/progress.png
  mpirl plot runs --x=seconds --output=figure.pdf

{ABOUT_RUNS}
A group's line is the interquartile mean of its seeds (the mean of their middle half), and its band
is a 95% confidence interval of that mean."""
_FIGURE_OF_MANY_RUNS = Path("curves.png")


def main(arguments: list[str]) -> int:
    """Run `mpirl plot` with these command-line arguments, and return the exit status."""
    args = _parser().parse_args(arguments)
    from mpirl.results.keys import SECONDS, UPDATES
    from mpirl.results.runs import find_runs, progress_key, shared_scores

    runs = find_runs(args.runs)
    steps = UPDATES if all(run.is_offline for run in runs) else progress_key(runs)
    axis = {"steps": steps, "seconds": SECONDS}.get(args.x, args.x)
    keys = list(dict.fromkeys(args.key))
    # A name that the user did not choose may belong to a file of theirs, now or after drawing.
    may_replace = always if args.output else if_made_by_mpirl
    if len(runs) == 1 and not args.by:
        from mpirl.results.run_figure import PICTURE, draw_run

        (run,) = runs
        beside_log = run.path / PICTURE if run.path.is_dir() else run.path.with_suffix(".png")
        output = args.output or _if_free(beside_log)
        draw_run(run, output, axis, keys, args.smooth, may_replace)
    else:
        from mpirl.results.group_figure import draw_groups
        from mpirl.results.groups import group_runs

        if not keys:
            scores = shared_scores(runs)
            keys = [key for key in scores if key.startswith("test/")] or scores
        output = args.output or _if_free(_FIGURE_OF_MANY_RUNS)
        draw_groups(group_runs(runs, args.by), output, axis, keys, args.smooth, may_replace)
    print(f"wrote {output}")
    return 0


def _if_free(default: Path) -> Path:
    """Return the figure's default path, or refuse it if a file of the user's is already there."""
    require_writable(default, if_made_by_mpirl)
    return default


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
        help="the logged values to draw, such as test/return, each in its own panel; by default "
        "the success rate and the return, and for a single run also its losses and times",
    )
    add(
        "--x",
        default="steps",
        help="what the plot's x axis shows: steps (the default), seconds, or any logged key",
    )
    add(
        "-o",
        "--output",
        type=user_path,
        metavar="FILE",
        help="the file to write the figure to, ending in .png, .svg or .pdf; by default "
        f"RUN/progress.png for one run, and {_FIGURE_OF_MANY_RUNS} for several",
    )
    return parser
