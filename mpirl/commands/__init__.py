"""Each command of the command line is a module here, whose `main` returns the exit status."""
