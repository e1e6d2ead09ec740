"""Refuses a wait, inside a host task, for something that waits for that very task."""

from contextvars import ContextVar

from .command import ENDED, Command

_enclosing: ContextVar[tuple[Command, ...]] = ContextVar("aioze host tasks", default=())


def enclosing_tasks() -> list[Command]:
    """Return the unfinished host tasks that the caller is inside."""
    return [task for task in _enclosing.get() if not task.done]


def enter_task(task: Command) -> None:
    """Note that the current context is inside this host task."""
    _enclosing.set((*enclosing_tasks(), task))


def _waits_for(commands: list[Command], task: Command) -> bool:
    """Whether one of the commands is the task, or has the task among its ancestors.

    A command never gains a predecessor, so each remembers the tasks that it was found clear of.
    """
    visited: set[Command] = set()
    unread = commands.copy()
    while unread:
        command = unread.pop()
        if command is task:
            return True
        # Nothing in the dispatcher waits for a host task.
        is_waiting = (
            command.sequence > task.sequence and command.number < 0 and command.state != ENDED
        )
        if is_waiting and command not in visited and task.sequence not in (command.clear_of or ()):
            visited.add(command)
            unread += *command.earlier, *(command.needs or ())
    for command in visited:
        command.clear_of = {task.sequence, *(command.clear_of or ())}
    return False


def wait_for_caller(commands: list[Command]) -> bool:
    """Whether one of the commands is a host task that the caller is inside, or waits for one."""
    return any(_waits_for(commands, task) for task in enclosing_tasks())


def refuse_deadlock(awaited: list[Command], what: str) -> None:
    """Raise if waiting for these commands would wait for the caller's own host task."""
    if wait_for_caller(awaited):
        raise RuntimeError(
            f"{what} would wait for the host task that it is called from; "
            "do it after that task, or do not give the task those buffers or that queue"
        )
