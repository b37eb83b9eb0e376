"""``python -m lightning_robust``."""

import sys

from lightning_robust.cli import main

if __name__ == "__main__":
    sys.exit(main())
