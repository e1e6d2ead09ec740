"""Gets a descriptor to a process that was sent only bytes.

The bytes are a `Ticket`: the address of a socket that the sender listens on, and a secret.
`multiprocessing` has such a service, but it leaves a file behind when it is killed, and it keeps
a descriptor open for ever if the receiver dies first. This one's socket has no file, and a ticket
keeps nothing alive: it is good for as long as the sender has the descriptor anyway.
"""

from __future__ import annotations

import errno
import os
import socket
import struct
import threading
import time
import weakref
from functools import partial
from typing import NamedTuple

from .._errors import ClosedError
from .._loop.exiting import finalizer
from .._loop.workers import in_background
from .._ze.descriptors import Descriptor

_SECRET_BYTES = 32
_SENDER_PATIENCE, _RECEIVER_PATIENCE = 5.0, 30.0
_NUMBER, _CREDENTIALS = struct.Struct("i"), struct.Struct("iII")


class Ticket(NamedTuple):
    address: str
    secret: bytes


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


class _Desk:
    """A process's offers. It has a socket and a thread for as long as there are any."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finalizer may want it while its thread has it.
        self._offers: dict[bytes, weakref.ref[Descriptor]] = {}
        self._secrets: weakref.WeakKeyDictionary[Descriptor, bytes] = weakref.WeakKeyDictionary()
        self._listener: socket.socket | None = None
        self._address = ""

    def offer(self, descriptor: Descriptor) -> Ticket:
        with self._lock:
            secret = self._secrets.setdefault(descriptor, os.urandom(_SECRET_BYTES))
            if secret not in self._offers:
                self._offers[secret] = weakref.ref(descriptor, partial(self._revoke, secret))
            if self._listener is None:
                self._listen()
            return Ticket(self._address, secret)

    def find(self, secret: bytes) -> Descriptor | None:
        reference = self._offers.get(secret)
        descriptor = None if reference is None else reference()
        return descriptor if descriptor is not None and descriptor.is_intact() else None

    def _listen(self) -> None:
        address = f"\0aioze-{os.urandom(16).hex()}"
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            listener.settimeout(None)
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            if not in_background(partial(self._serve, listener)):
                raise RuntimeError("cannot start the thread that sends a handle's descriptor")
        except BaseException:
            listener.close()
            raise
        self._listener, self._address = listener, address

    @finalizer
    def _revoke(self, secret: bytes, _: object) -> None:
        with self._lock:
            self._offers.pop(secret, None)
            if not self._offers and (listener := self._listener) is not None:
                self._listener = None
                listener.shutdown(socket.SHUT_RDWR)  # Its thread then closes it.

    def _serve(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    connection, _ = listener.accept()
                except OSError as error:
                    if error.errno in (errno.EINVAL, errno.EBADF):
                        return
                    time.sleep(0.05)  # The process is short of descriptors.
                    continue
                with connection:
                    self._answer(connection)

    def _answer(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(_SENDER_PATIENCE)
            if _is_same_user(connection) and (found := self.find(connection.recv(_SECRET_BYTES))):
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _NUMBER.pack(found.number)
                connection.sendmsg([b"+"], [rights], socket.MSG_NOSIGNAL)
        except OSError:
            pass  # The receiver has died, or else learns of it when the connection closes.

    def leave_to_parent(self) -> None:
        """In a forked child. Its copy of the socket would make a dead parent look alive."""
        if self._listener is not None:
            self._listener.close()
        self._lock, self._listener = threading.RLock(), None


_desk = _Desk()
os.register_at_fork(after_in_child=_desk.leave_to_parent)

offer = _desk.offer


def redeem(ticket: Ticket) -> Descriptor:
    """This blocks until the sender's thread answers. It raises `ClosedError` for a stale ticket."""
    if (own := _desk.find(ticket.secret)) is not None:
        return own
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(_RECEIVER_PATIENCE)
            connection.connect(ticket.address)
            if not _is_same_user(connection):
                raise ClosedError("it comes from a process of another user")
            connection.send(ticket.secret, socket.MSG_NOSIGNAL)
            room = socket.CMSG_SPACE(_NUMBER.size)
            answer, rights, _, _ = connection.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)
    except ConnectionError:
        answer, rights = b"", []
    except OSError as error:
        raise ClosedError(f"its sender could not be asked for the descriptor ({error})") from None
    if not answer:
        raise ClosedError(
            "its sender had ended, or had let go of it, before it arrived; a sender must keep the "
            "handle, or what it stands for, until then"
        )
    if not rights:
        raise ClosedError("this process had too many open files when it arrived")
    return Descriptor(_NUMBER.unpack(rights[0][2])[0])
