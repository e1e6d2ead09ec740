"""Keeps what names a person or a machine out of a report."""

import getpass
import os
import re
import sys
from pathlib import Path

_FOLDERS = re.compile(
    r"(?<![\w>.])/(?!dev/|sys/)(?:[^\s/'\":,;()]+/)+"  # an absolute path's, except the system's
    r"|(?<=<path>)(?:/[^\s/'\":]+)*/"  # those that follow a folder which is masked already
)


def scrub(text: str) -> str:
    """Shorten each path to its last part, and drop the names of the user and of the host."""
    known = {os.path.expanduser("~"), sys.prefix, str(Path(__file__).parents[2])}  # noqa: PTH111
    # The known folders go first, because their names may hold spaces, at which `_FOLDERS` stops.
    for folder in sorted(known - {"/", "~"}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w.]){re.escape(folder)}(?!\w)", "<path>", text)
    text = _FOLDERS.sub("<path>/", text).replace("<path><path>", "<path>")
    host = os.uname().nodename
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = ""
    for name, mask in ((host, "<host>"), (host.partition(".")[0], "<host>"), (user, "<user>")):
        if name not in ("", "root"):
            text = re.sub(rf"(?<![\w<]){re.escape(name)}(?![\w>])", mask, text)
    return text
