"""`python -m jaxdata`."""

import sys

from jaxdata._front.cli import main

if __name__ == "__main__":
    sys.exit(main())
