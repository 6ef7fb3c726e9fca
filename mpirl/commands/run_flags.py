"""The flags that choose, group and smooth runs, which `mpirl plot` and `mpirl compare` share."""

from mpirl.commands.parser import Parser, names, number

ABOUT_RUNS = """\
A RUN is a run folder, a log file, or a folder with runs below it, such as a sweep's. It may be in
progress, and may come from baselines or Stable-Baselines3. Runs that differ only by seed form a
group; other libraries' runs are grouped by name, so that ppo-0 and ppo-1 are two seeds of ppo."""


def add_run_flags(parser: Parser) -> None:
    """Add the arguments that name the runs to plot or compare, and the flags --by and --smooth."""
    add = parser.add_argument
    add(
        "runs",
        nargs="+",
        metavar="RUN",
        help="the training runs to read: each a run folder, a log file, or a folder of runs",
    )
    add(
        "--by",
        type=names,
        action="extend",
        default=[],
        metavar="SETTING,...",
        help="treat runs as seeds of one group if they agree in these settings, as in --by=alg; "
        "by default they must agree in all settings but the seed",
    )
    add(
        "--smooth",
        type=number(int, 1, 10_000),
        default=1,
        metavar="N",
        help="smooth each curve by replacing each value with the mean of the last N logged values",
    )
