"""The errors for what a fused function cannot do."""

import sys
from types import FrameType

_DO_IT_OUTSIDE = "do that outside the function, in a kernel of your own or in another library"


def refusal(what: str, advice: str = _DO_IT_OUTSIDE) -> TypeError:
    """An error that names the user's line: the innermost that is neither aioze's nor NumPy's."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in ("aioze", "numpy"):
        frame = frame.f_back
    line = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
    return TypeError(f"a fused function cannot use {what} ({line}); {advice}")


def leftover_refusal() -> TypeError:
    return refusal(
        "an array, an extent or a number that is left over from an earlier call",
        "they have no values outside that call, so return what you need and pass it in again",
    )
