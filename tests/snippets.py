"""The Python code in the manual's pages. This needs only the standard library."""

import re
import textwrap

_PROGRAM = """\
import asyncio, aioze, numpy as np
async def main() -> None:
    async with aioze.open_device() as device:
{body}asyncio.run(main())
"""


def code_in(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


def as_program(code):
    """A snippet is either a whole program, or the body of a block that has opened `device`."""
    return code if "import aioze" in code else _PROGRAM.format(body=textwrap.indent(code, " " * 8))
