"""Takes a file descriptor to a process that was sent only bytes.

The bytes are a `Voucher`: the address of a socket that the sender listens on, and a secret.
`multiprocessing` has such a service, but it leaves a file behind when it is killed, and it keeps
a descriptor open for ever if the receiver dies first. The socket here has no file, and a voucher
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
_SENDER_TIMEOUT = 5.0
_RECEIVER_TIMEOUT = 30.0
_ACCEPT_RETRY_SECONDS = 0.05
_NUMBER = struct.Struct("i")
_CREDENTIALS = struct.Struct("iII")  # struct ucred


class Voucher(NamedTuple):
    """Where to ask for a descriptor, and the secret that gets it."""

    address: str
    secret: bytes


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _pid, uid, _gid = _CREDENTIALS.unpack(credentials)
    return bool(uid == os.geteuid())


class _DescriptorServer:
    """Sends a descriptor to any process of the same user that shows its secret.

    A process has one server. It has a socket and a thread only while some voucher is good.
    """

    def __init__(self) -> None:
        # A finalizer may run on a thread that holds the lock already.
        self._lock = threading.RLock()
        self._descriptors: dict[bytes, weakref.ref[Descriptor]] = {}
        self._secrets: weakref.WeakKeyDictionary[Descriptor, bytes] = weakref.WeakKeyDictionary()
        self._listener: socket.socket | None = None
        self._address = ""

    def issue(self, descriptor: Descriptor) -> Voucher:
        """A voucher for the descriptor. It is good until the descriptor is dropped or closed."""
        with self._lock:
            secret = self._secrets.setdefault(descriptor, os.urandom(_SECRET_BYTES))
            if secret not in self._descriptors:
                self._descriptors[secret] = weakref.ref(descriptor, partial(self._revoke, secret))
            if self._listener is None:
                self._listen()
            return Voucher(self._address, secret)

    def find(self, secret: bytes) -> Descriptor | None:
        reference = self._descriptors.get(secret)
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
        """Forget a descriptor that has been dropped, and stop listening if it was the last."""
        with self._lock:
            self._descriptors.pop(secret, None)
            if not self._descriptors and (listener := self._listener) is not None:
                self._listener = None
                listener.shutdown(socket.SHUT_RDWR)  # `_serve` then ends, and closes the socket.

    def _serve(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    connection, _ = listener.accept()
                except OSError as error:
                    if error.errno in (errno.EINVAL, errno.EBADF):
                        return
                    time.sleep(_ACCEPT_RETRY_SECONDS)  # The process is short of descriptors.
                    continue
                with connection:
                    self._answer(connection)

    def _answer(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(_SENDER_TIMEOUT)
            if _is_same_user(connection) and (found := self.find(connection.recv(_SECRET_BYTES))):
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _NUMBER.pack(found.number)
                connection.sendmsg([b"+"], [rights], socket.MSG_NOSIGNAL)
        except OSError:
            # Either the receiver has died, or it learns of the failure when the connection closes.
            pass

    def leave_to_parent(self) -> None:
        """Close a forked child's copy of the socket, which would make a dead parent look alive."""
        if self._listener is not None:
            self._listener.close()
        self._lock, self._listener = threading.RLock(), None


_server = _DescriptorServer()
os.register_at_fork(after_in_child=_server.leave_to_parent)

issue = _server.issue


def redeem(voucher: Voucher) -> Descriptor:
    """Fetch a voucher's descriptor, blocking until the sender's thread answers.

    It raises `ClosedError` with the reason why the handle is stale.
    """
    if (own := _server.find(voucher.secret)) is not None:
        return own
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(_RECEIVER_TIMEOUT)
            connection.connect(voucher.address)
            if not _is_same_user(connection):
                raise ClosedError("it comes from a process of another user")
            connection.send(voucher.secret, socket.MSG_NOSIGNAL)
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
    _level, _type, data = rights[0]
    (number,) = _NUMBER.unpack(data)
    return Descriptor(number)
