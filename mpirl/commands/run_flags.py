"""The flags that `plot` and `compare` share."""

from mpirl.commands.parser import Parser, names, number

ABOUT_RUNS = """\
A RUN is a run folder, a log file, or a folder with runs below it, such as a sweep's. It may be in
progress, and may come from baselines or Stable-Baselines3. Runs that differ only by seed form a
group; other libraries' runs are grouped by name, so that ppo-0 and ppo-1 are two seeds of ppo."""


def add_run_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN")
    add(
        "--by",
        type=names,
        action="extend",
        default=[],
        metavar="SETTING,...",
        help="group by these settings, in place of all that differ",
    )
    add(
        "--smooth",
        type=number(int, 1, 10_000),
        default=1,
        metavar="N",
        help="take each value as the mean of the last N logged",
    )
