"""A client's leaving, its body and admission: under every loop, and under uvicorn."""

import asyncio
import gc
import json
import socket
import weakref
from collections import Counter
from contextlib import asynccontextmanager
from contextvars import ContextVar

import anyio
import pytest
import uvicorn
from loops import ASYNCIO_LOOPS, backends
from support import PATIENCE, BoomError, run_python, turns, until

import aioze
from aioze.serving import (
    Admission,
    Batcher,
    BodyTooLargeError,
    DisconnectedError,
    read_body,
    while_connected,
)

pytestmark = [pytest.mark.anyio, pytest.mark.once]

LOOPS = {each.id: each.values[0] for each in backends()}
on_asyncio = pytest.mark.parametrize("anyio_backend", [*ASYNCIO_LOOPS], indirect=True)
LEFT = {"type": "http.disconnect"}


@pytest.fixture(params=LOOPS)
def anyio_backend(request):
    return LOOPS[request.param]


def part(body, more=False):
    return {"type": "http.request", "body": body, "more_body": more}


def http(path="/work", length=None):
    headers = [] if length is None else [(b"content-length", length)]
    return {"type": "http", "path": path, "headers": headers}


class Client:
    """An ASGI `receive` that gives these messages, or raises these errors, and then waits."""

    def __init__(self, *messages):
        self.messages, self.listeners = list(messages), 0
        self._changed = anyio.Event()

    def add(self, message):
        self.messages.append(message)
        self._changed.set()

    async def __call__(self):
        self.listeners += 1
        try:
            while not self.messages:
                await self._changed.wait()
                self._changed = anyio.Event()
        finally:
            self.listeners -= 1
        if isinstance(message := self.messages.pop(0), Exception):
            raise message
        return message


async def test_a_client_that_stays_gets_the_outcome_and_nothing_is_left_running():
    variable, client = ContextVar("variable"), Client(part(b"unread", True), part(b""))

    async def work(outcome):
        variable.set(outcome)
        await until(lambda: client.listeners)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    assert await while_connected(client, work(7)) == variable.get() == 7
    await until(lambda: not client.listeners)
    for error in BoomError(), TimeoutError():
        with pytest.raises(type(error)) as caught:
            await while_connected(client, work(error))
        assert caught.value is error
        await until(lambda: not client.listeners)
    client.add(LEFT)
    await turns()
    assert client.messages == [LEFT]


@pytest.mark.parametrize("kind", ["http.disconnect", "websocket.disconnect"])
async def test_leaving_cancels_the_work_and_spares_the_caller(kind):
    client, happened = Client(part(b"")), []

    async def work():
        await until(lambda: client.listeners)
        client.add({"type": kind})
        try:
            await anyio.sleep_forever()
        finally:
            happened.append("cancelled")

    with pytest.raises(DisconnectedError, match="the client left") as caught:
        await while_connected(client, work())
    assert happened == ["cancelled"] and isinstance(caught.value, aioze.Error)
    await turns()  # No cancellation is left over.


async def test_work_that_never_waits_has_its_result(caplog):
    async def work():
        return 1

    assert await while_connected(Client(LEFT), work()) == 1
    await turns()
    assert not caplog.records


async def test_an_operation_can_be_the_awaitable():
    async with aioze.open_device() as device:
        event = device.event()
        waiting = device.barrier([event])
        with pytest.raises(DisconnectedError):
            await while_connected(Client(LEFT), waiting)
        event.set()
        await while_connected(Client(), waiting)


async def test_the_callers_own_cancellation_is_not_a_disconnection():
    for messages in (), (LEFT,):
        client = Client(*messages)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await while_connected(client, anyio.sleep_forever())
        await turns()
        assert scope.cancelled_caught and client.listeners == 0


@on_asyncio
async def test_asyncio_cancels_once_and_keeps_its_count():
    cleaned = []

    async def work(also=lambda: None):
        try:
            await asyncio.Future()
        finally:
            also()
            await turns()
            cleaned.append(True)

    inner = asyncio.create_task(work())
    for awaitable in inner, work():
        with pytest.raises(DisconnectedError):
            await while_connected(Client(LEFT), awaitable)
    assert inner.cancelled() and len(cleaned) == 2 and not asyncio.current_task().cancelling()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as deadline:
            await while_connected(Client(LEFT), work(lambda: deadline.reschedule(0)))
    assert not asyncio.current_task().cancelling()


@on_asyncio
async def test_a_closed_call_stops_listening():
    client = Client()
    call = while_connected(client, asyncio.Future())
    call.send(None)
    await until(lambda: client.listeners)
    call.close()
    await until(lambda: not client.listeners)


async def test_no_failure_of_receive_or_of_a_cleanup_is_dropped(caplog):
    async def untidy():
        try:
            await anyio.sleep_forever()
        finally:
            raise KeyError("cleanup")

    with pytest.raises(BoomError):
        await while_connected(Client(BoomError()), anyio.sleep_forever())
    with pytest.raises(KeyError):
        await while_connected(Client(LEFT), untidy())
    assert not caplog.records
    with pytest.raises(KeyError):
        await while_connected(Client(BoomError()), untidy())
    assert [record.exc_info[0] for record in caplog.records] == [BoomError]
    assert await while_connected(untidy, turns()) is None
    await turns()
    assert [record.exc_info[0] for record in caplog.records] == [BoomError, KeyError]
    caplog.clear()


@on_asyncio
async def test_a_result_is_returned_in_the_turn_in_which_it_came():
    later = []

    async def work():
        await turns()
        asyncio.get_running_loop().call_soon(later.append, True)

    await while_connected(Client(), work())
    assert not later


async def test_a_receive_that_never_waits_does_not_hold_the_loop():
    client = Client(*[part(b"x", True)] * 10_000)
    await while_connected(client, turns())
    assert 0 < len(client.messages) < 10_000


@on_asyncio
async def test_a_request_is_freed_without_the_collector():
    client = Client()
    alive = weakref.ref(client)
    gc.disable()
    try:
        await while_connected(client, turns())
        del client
        await turns()
        assert alive() is None
    finally:
        gc.enable()


async def test_a_body_is_read_up_to_its_limit_and_no_further():
    client = Client(part(b"ab", True), {"type": "http.request", "more_body": True}, part(b"cd"))
    assert await read_body(http(length=b"4"), client, max_bytes=4) == b"abcd"
    assert await read_body(http(), Client({"type": "http.request"}), max_bytes=0) == b""
    for length, unread in (b"5", 3), (b"9" * 5000, 3), (None, 1), (b"1", 1), (b"many", 1):
        client = Client(part(b"abcd", True), part(b"e", True), part(b"f"))
        with pytest.raises(BodyTooLargeError, match="larger than 4 bytes"):
            await read_body(http(length=length), client, max_bytes=4)
        assert len(client.messages) == unread
    with pytest.raises(BodyTooLargeError):
        await read_body(http(), Client(part(b"abcde")), max_bytes=4)
    with pytest.raises(DisconnectedError):
        await read_body(http(), Client(part(b"a", True), LEFT), max_bytes=4)


async def test_wrong_arguments_are_named():
    forever, batcher = anyio.sleep_forever, Batcher(id, max_size=1)
    for call, kind, cause in [
        (lambda: while_connected({}, forever()), TypeError, "request.receive, not dict"),
        (lambda: while_connected(dict, forever()), TypeError, "one that returns dict"),
        (lambda: while_connected(Client(b""), forever()), TypeError, "bytes .* is no message"),
        (lambda: while_connected(Client(), forever), TypeError, "awaitable .* not function"),
        (lambda: read_body(None, Client(), max_bytes=1), TypeError, "scope .* not NoneType"),
        (lambda: read_body({"type": "lifespan"}, Client(), max_bytes=1), ValueError, "lifespan"),
        (lambda: read_body(http(), None, max_bytes=1), TypeError, "receive .* not NoneType"),
        (lambda: read_body(http(), Client(), max_bytes=-1), ValueError, "max_bytes"),
        (lambda: Admission(id, paths=["/"]), TypeError, "is a Batcher"),
        (lambda: Admission(batcher, paths="/work"), TypeError, "is a list"),
        (lambda: Admission(batcher, paths=[b"/"]), TypeError, "strings, not bytes"),
        (lambda: Admission(batcher, paths=[]), ValueError, "at least one"),
        (lambda: Admission(batcher, paths=["work"]), ValueError, "'work'"),
        (lambda: Admission(batcher, paths=["/"], on_refusal=forever), TypeError, "plain"),
        (lambda: Admission(batcher, paths=["/"]).middleware(None), TypeError, "application"),
    ]:
        with pytest.raises(kind, match=cause):
            await call()


class Service:
    """A plain ASGI application that echoes bodies through a batcher, once `go` is set."""

    def __init__(self, **limits):
        self.go, self.batches, self.entered, self.counts = anyio.Event(), [], [], Counter()
        self.batcher = Batcher(self._echo, max_in_flight=1, **limits)
        self.admission = Admission(
            self.batcher, paths=["/work"], on_refusal=lambda: self.counts.update(["refused"])
        )
        self.app = self.admission.middleware(self._route)

    async def _echo(self, bodies):
        self.batches.append(bodies)
        await self.go.wait()
        return bodies

    async def _route(self, scope, receive, send):
        status, body = 200, b""
        if scope["type"] == "http" and scope["path"] == "/work":
            try:
                body = await read_body(scope, receive, max_bytes=10)
                self.entered.append(body)
                body = await while_connected(receive, self.batcher(body))
                await self.admission.pace_answer()
            except DisconnectedError:
                status = 499
            except BodyTooLargeError:
                status = 413
        self.counts[status] += 1
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body", "body": body})

    async def ask(self, body=b"", scope=None):
        sent = {}

        async def send(message):
            sent.update(message)

        await self.app(scope or http(), Client(part(body)), send)
        return sent


async def test_a_full_batcher_refuses_its_own_paths_only():
    service = Service(max_size=1, max_pending=2)
    async with service.batcher, anyio.create_task_group() as tasks:
        tasks.start_soon(service.ask)
        await until(lambda: service.batches)
        for _ in range(2):
            assert not service.admission.refuse_if_full()
            before = service.batcher.pending
            tasks.start_soon(service.ask)
            await until(lambda before=before: service.batcher.pending > before)
        for _ in range(2):
            refusal = await service.ask()
            assert json.loads(refusal["body"]) == {"detail": "the service is overloaded"}
            assert refusal["status"] == 503 and refusal["headers"] == [
                (b"retry-after", b"1"),
                (b"content-length", b"%d" % len(refusal["body"])),
                (b"content-type", b"application/json"),
            ]
            refusal["headers"].append((b"added", b"by other middleware"))
        for scope in http("/health"), {"type": "lifespan"}, http() | {"type": "websocket"}:
            assert (await service.ask(scope=scope))["status"] == 200
        service.go.set()
    assert service.counts == {200: 6, "refused": 2}


async def test_a_burst_passes_a_few_at_a_time_and_cancelled_requests_lose_no_place():
    service, scopes = Service(max_size=4, max_pending=60), []

    async def ask():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await service.ask()

    async with service.batcher:
        async with anyio.create_task_group() as tasks:
            for _ in range(50):
                tasks.start_soon(ask)
            await until(lambda: len(service.entered) > 4)
            tasks.cancel_scope.cancel()
        service.go.set()
        for leaving in 0, 20:
            scopes.clear()
            service.counts.clear()
            service.entered.clear()
            async with anyio.create_task_group() as tasks:
                for _ in range(50):
                    tasks.start_soon(ask)
                while len(scopes) < 50:
                    await anyio.lowlevel.checkpoint()
                for scope in scopes[10 : 10 + leaving]:
                    scope.cancel()
                with anyio.fail_after(PATIENCE):
                    while service.counts[200] < 50 - leaving:
                        assert len(service.entered) <= 8
                        service.entered.clear()
                        await anyio.lowlevel.checkpoint()
            assert service.counts == {200: 50 - leaving}


@asynccontextmanager
async def under_uvicorn(app, protocol):
    """Serve the app, and yield a function that sends a request on a new connection."""
    config = uvicorn.Config(app, http=protocol, ws="none", lifespan="off", log_config=None)
    server, writers = uvicorn.Server(config), []

    async def post(body, length=None):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writers.append(writer)
        head = b"POST /work HTTP/1.1\r\nHost: test\r\nConnection: close\r\nContent-Length: %d"
        writer.write(head % (length or len(body)) + b"\r\n\r\n" + body)
        return reader, writer

    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started)
            async with asyncio.timeout(PATIENCE):
                yield post
        finally:
            for writer in writers:
                writer.close()
            server.should_exit = True
            await running


@on_asyncio
@pytest.mark.parametrize("protocol", ["h11", "httptools"])
async def test_real_clients_leave_stay_and_are_refused(protocol, caplog):
    service = Service(max_size=2, max_pending=2)
    async with service.batcher, under_uvicorn(service.app, protocol) as post:
        try:
            _, running = await post(b"running")
            await until(lambda: service.batches)
            _, halfway = await post(b"half", 8)
            assert b" 413 " in await (await post(b"", 11))[0].readline()
            _, waiting = await post(b"waiting")
            staying, _ = await post(b"staying")
            await until(lambda: service.batcher.pending == 2)
            assert b" 503 " in await (await post(b""))[0].readline()
            running.close()
            halfway.close()
            waiting.transport.abort()
            await until(lambda: service.counts[499] == 3)
        finally:
            service.go.set()
        assert b"\r\nstaying\r\n" in await staying.read()
    assert service.batches == [[b"running"], [b"staying"]]
    assert service.counts == {200: 1, 413: 1, 499: 3, "refused": 1} and not caplog.records


def test_no_web_framework_is_imported():
    code = "import sys, aioze.serving; print(*{name.split('.')[0] for name in sys.modules})"
    imported = set(run_python("-c", code).stdout.split())
    assert "aioze" in imported and not imported & {"fastapi", "starlette", "uvicorn"}
