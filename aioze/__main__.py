"""Runs the `aioze` command for `python -m aioze`."""

import sys

from ._cli import main

sys.exit(main())
