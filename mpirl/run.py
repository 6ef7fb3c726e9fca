"""The entry point `python -m mpirl.run [flags]`, which trains a policy as `mpirl train` does."""

import sys

from mpirl.__main__ import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
