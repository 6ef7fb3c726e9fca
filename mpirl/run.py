"""`python -m mpirl.run [flags]` trains."""

import sys

from mpirl.__main__ import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
