"""The command line: one file per command, each with `main(arguments) -> exit status`."""
