"""Compiler options, as users write them."""

import os
from collections.abc import Iterable


def normalize(options: Iterable[str]) -> list[str]:
    """One item for each flag, with the value of a `-D`, `-U` or `-I` attached to it."""
    if isinstance(options, str | bytes):
        raise TypeError(f"options is a sequence of flags, such as [{options!r}], not one string")
    flags: list[str] = []
    for option in options:
        text = os.fspath(option) if isinstance(option, os.PathLike) else option
        if not isinstance(text, str):
            raise TypeError(f"a compiler option is a string, not {type(option).__name__}")
        if "\0" in text:
            raise ValueError(f"the compiler option {text!r} contains a NUL character")
        if flags and flags[-1] in ("-D", "-U", "-I"):
            flags[-1] += text
        elif text[:2] in ("-D", "-U", "-I"):
            flags.append(text[:2] + text[2:].lstrip())
        else:
            flags += text.split()
    return flags
