"""The format of OpenCL C's `printf`."""

import re

CONVERSION = re.compile(
    rb"%%|%(?P<flags>[-+ #0]*+(?:\*|\d*+)(?:\.(?:\*|\d*+))?)(?:v(?P<components>2|3|4|8|16))?"
    rb"(?P<length>hh|hl|h|ll?)?(?P<letter>[aAcdeEfFgGiopsuxX])"
)
"""Matches one conversion. `flags` includes the width and the precision. `%%` sets no group."""
