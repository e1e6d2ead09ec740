"""Names for commands, in traces and drawings."""

from .._order.command import Command
from .host_task import HostTask
from .launch import Launch
from .slots import ModelReplay


def printable(text: object) -> str:
    return "".join(char if char.isprintable() else " " for char in str(text))


def label(command: Command) -> str:
    """Return the title and one detail, such as the kernel's name, of a command that is not done."""
    if isinstance(command, HostTask):
        function = command.keep_alive[0]
        detail = getattr(function, "__name__", type(function).__name__)
    elif isinstance(command, Launch):
        detail = getattr(command.keep_alive, "name", "")
    elif isinstance(command, ModelReplay):
        detail = command.name
    else:
        nbytes = sum(region.nbytes for region in command.writes or command.reads)
        detail = f"{nbytes} bytes" if nbytes else ""
    return printable(f"{command.title} {detail}").strip()
