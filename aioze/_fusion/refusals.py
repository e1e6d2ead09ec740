"""The error for what a fused function cannot do."""

import sys
from types import FrameType


def refusal(what: str, advice: str = "") -> TypeError:
    """It names the user's line: the latest one that is neither aioze's nor NumPy's."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in ("aioze", "numpy"):
        frame = frame.f_back
    place = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
    return TypeError(f"a fused function cannot use {what} ({place}){'; ' * bool(advice)}{advice}")
