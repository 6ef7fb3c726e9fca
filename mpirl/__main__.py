"""The entry point of `mpirl COMMAND [arguments]`, which trains if no command is named."""

import sys
from importlib import import_module
from typing import NoReturn

from mpirl.errors import UsageError
from mpirl.mpi import signals
from mpirl.mpi.faults import run_main

COMMANDS = {
    "train": "train a policy; the default, and the same as python -m mpirl.run",
    "copy": "write a built-in algorithm to a file of your own, to edit and run",
    "plot": "plot the learning curves of one run, or compare those of many",
    "compare": "tabulate runs' final scores with intervals, and their time to a threshold",
    "eval": "evaluate a saved policy on seeded episodes, without exploration noise",
    "play": "watch or record a policy, or drive an environment by hand",
    "export": "write a policy as ONNX or torch.export",
    "collect": "record episodes of a policy, a scripted expert or the keyboard as a dataset",
    "convert": "convert a dataset or a run's replay buffers to mpirl's format, or to Minari",
    "inspect": "summarize a dataset, a policy or a run",
    "sweep": "run a grid or a search of settings and seeds, here or on Slurm",
    "submit": "submit a Slurm job that requeues itself until its run is complete",
    "doctor": "check MPI, the hardware and rendering, with a cure for each fault",
}


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run the command that the arguments name, and exit with its status."""
    run_main(lambda: _dispatch(sys.argv[1:] if arguments is None else arguments))


def _dispatch(arguments: list[str]) -> int:
    if arguments in (["-h"], ["--help"]):
        listed = "".join(f"  {name:9}{summary}\n" for name, summary in COMMANDS.items())
        print(f"usage: mpirl [COMMAND] [--help] ...\n\n{listed}", end="")
        return 0
    if arguments == ["--version"]:
        print(import_module("mpirl").__version__)
        return 0
    named = bool(arguments) and not arguments[0].startswith("-")
    command, *rest = arguments if named else ["train", *arguments]
    if command not in COMMANDS:
        raise UsageError(f"unknown command {command}; use {', '.join(COMMANDS)}")
    if command == "train":
        signals.install()  # before the slow imports, during which a queue's warning may come
    return import_module(f"mpirl.commands.{command}").main(rest)


if __name__ == "__main__":
    main()
