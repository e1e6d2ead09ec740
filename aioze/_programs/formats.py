"""The format of OpenCL C's `printf`."""

import re

CONVERSION = re.compile(
    rb"%%|%(?P<flags>[-+ #0]*+(?:\*|\d*+)(?:\.(?:\*|\d*+))?)(?:v(?P<lanes>2|3|4|8|16))?"
    rb"(?P<length>hh|hl|h|ll?)?(?P<letter>[aAcdeEfFgGiopsuxX])"
)
"""The flags include the width and the precision. A `%%` has none of the groups."""
