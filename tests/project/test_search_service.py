"""The search service over real HTTP on loopback, against NumPy, on scikit-learn's digits."""

import asyncio
import importlib.util
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import numpy as np
import pytest
import pytest_asyncio
from prometheus_client.parser import text_string_to_metric_families
from support import PATIENCE, ROOT, run_python, until

import aioze
from aioze._cpu_controls import CpuControls

SERVICE = ROOT / "examples" / "search_service"
with mock.patch.object(sys, "path", [str(SERVICE), *sys.path]):
    from device_index import DeviceIndex
    from embeddings import Hits, UnusableEmbeddingsError
    from routes import Limits, create_app
    from server import create_server, listen

# Read directly, since importing scikit-learn takes longer than these tests.
_SKLEARN = Path(importlib.util.find_spec("sklearn").origin).parent
DIGITS = np.loadtxt(_SKLEARN / "datasets/data/digits.csv.gz", delimiter=",")[:, :-1]
UNHURRIED = 100
"""Seconds for a request, where the test is not about its time limit."""


def assert_nearest(answer, matrix, vector, k):
    matrix = matrix.astype(np.float64)
    lengths = np.linalg.norm(matrix, axis=1) * np.linalg.norm(vector)
    cosines = matrix @ vector / np.where(lengths > 0, lengths, 1)
    assert len(set(answer["ids"])) == min(k, len(matrix))
    np.testing.assert_allclose(answer["scores"], np.sort(cosines)[::-1][:k], atol=2e-6)
    np.testing.assert_allclose(answer["scores"], cosines[answer["ids"]], atol=2e-6)


class Client(httpx.AsyncClient):
    def __init__(self, port):
        super().__init__(
            base_url=f"http://127.0.0.1:{port}",
            trust_env=False,
            verify=False,
            timeout=UNHURRIED,
            # Well before uvicorn closes an idle connection, which would race with its next use.
            limits=httpx.Limits(keepalive_expiry=1),
        )

    async def search(self, vector, **options):
        return await self.post("/search", json={"vector": vector.tolist(), **options})

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.get("/metrics")).text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (name, labels))

    async def until(self, value, name, **labels):
        async with asyncio.timeout(PATIENCE):
            while await self.metric(name, **labels) != value:
                await asyncio.sleep(0.002)

    async def begin(self, vector, withheld=0):
        """Send a search on a connection of its own, except for its last `withheld` bytes."""
        body = json.dumps({"vector": vector.tolist()}).encode()
        head = f"POST /search HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", self.base_url.port)
        writer.write(head.encode() + body[: len(body) - withheld])
        return reader, writer


async def load(device, folder, matrix=DIGITS, max_batch=Limits.max_batch):
    np.save(folder / "matrix.npy", matrix)
    return await DeviceIndex.load(device, folder / "matrix.npy", max_batch)


@asynccontextmanager
async def serving(index, timeout=UNHURRIED, **limits):
    server = create_server(index, Limits(timeout=timeout, **limits))
    with listen("127.0.0.1", 0) as listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            await until(lambda: server.started)
            async with Client(listener.getsockname()[1]) as client:
                client.server = server
                yield client
        finally:
            server.should_exit = True
            await running


@pytest.mark.asyncio
async def test_concurrent_searches_match_numpy(device, tmp_path):
    noise = np.random.default_rng(0).normal(size=(45, 64))
    asked = [(DIGITS[i * 40] + noise[i], (1, 10, 37)[i % 3]) for i in range(45)]
    asked.append((-DIGITS[0], 1000))
    async with serving(await load(device, tmp_path)) as client:
        responses = await asyncio.gather(*(client.search(vector, k=k) for vector, k in asked))
        for response, (vector, k) in zip(responses, asked, strict=True):
            assert_nearest(response.json(), DIGITS, vector, k)
        assert await client.metric("search_requests_total", status="200") == 46
        assert await client.metric("search_seconds_count") == 46
        assert await client.metric("search_device_bytes") > DIGITS.size * 4


@pytest.mark.once
@pytest.mark.asyncio
async def test_awkward_matrices(device, tmp_path):
    few = np.array([[0, 0, 0], [2, 0, 0], [-1, 0, 0], [1, 0, 0]], ">i2", order="F")
    async with serving(await load(device, tmp_path, few)) as client:
        answer = (await client.search(np.array([1e-320, 0, 0]))).json()
        assert answer == {"ids": [1, 3, 0, 2], "scores": [1, 1, 0, -1]}
    scales = 5e-324, 1e-200, 1e-160, 1, 1e200, 4e307
    async with serving(await load(device, tmp_path, np.outer(scales, [3, 4]))) as client:
        for scale in 5e-324, 1, 1.7e308:
            answer = (await client.search(np.array([scale, scale]))).json()
            np.testing.assert_allclose(answer["scores"], [1.4 / 2**0.5] * 6, atol=2e-6)
    # More blocks than a group has work-items, and a tie between the first and the last.
    tall = np.random.default_rng(0).normal(size=(270_001, 5)).astype(np.float16)
    tall[-1] = tall[7]
    async with serving(await load(device, tmp_path, tall, 1), max_batch=1) as client:
        answer = (await client.search(tall[7], k=50)).json()
        assert_nearest(answer, tall, tall[7].astype(float), 50)
        assert answer["ids"][:2] == [7, 270_000]


@pytest.mark.once
@pytest.mark.asyncio(loop_scope="class")
class TestRequests:
    """These share an index, since building its kernels takes longer than any of them."""

    @pytest_asyncio.fixture(scope="class", loop_scope="class")
    @classmethod
    async def index(cls, tmp_path_factory):
        async with aioze.open_device() as device:
            index = await load(device, tmp_path_factory.mktemp("index"))
            matrix_bytes = device.stats().bytes_in_use
            yield index
            await until(lambda: device.stats().bytes_in_use == matrix_bytes)

    @pytest.fixture(autouse=True)
    def driver(self):
        """Replace the usual fixture, which would count the shared device's pool as a leak."""
        controls = CpuControls()
        yield controls
        assert controls.take_misuse() == ""

    async def test_bad_requests_are_told_the_cause(self, index):
        ones = [1] * 64
        causes = {
            "{": "body: Invalid JSON",
            "[]": "body: Input should be an object",
            "{}": "vector: Field required",
            json.dumps({"vector": [1, 2]}): "2 numbers, not 64",
            json.dumps({"vector": [0] * 64}): "no direction",
            json.dumps({"vector": [*ones[1:], "1"]}): "vector.63",
            json.dumps({"vector": [np.nan, *ones[1:]]}): "vector.0: Input should be a finite",
            json.dumps({"vector": ones, "k": 0}): "k: Input should be greater",
            json.dumps({"vector": ones, "k": 1001}): "k: Input should be less",
            json.dumps({"vector": ones, "top": 3}): "top: Extra inputs",
        }

        async def chunks():
            for _ in range(3):
                yield b" " * 1000

        async with serving(index, max_body=2000) as client:
            for body, cause in causes.items():
                response = await client.post("/search", content=body)
                assert response.status_code == 422 and cause in response.json()["detail"], body
            for body in b" " * 2001, chunks():
                assert (await client.post("/search", content=body)).status_code == 413
            fitting = json.dumps({"vector": ones}).ljust(2000)
            assert (await client.post("/search", content=fitting)).status_code == 200
            assert await client.metric("search_batch_size_sum") == 1
            assert "requestBody" in (await client.get("/openapi.json")).text

    @pytest.mark.cpu_driver
    async def test_overload_is_refused_and_the_rest_is_batched(self, index, driver):
        async with serving(index, max_pending=11, max_in_flight=1) as client:
            late_reader, late = await client.begin(DIGITS[0], withheld=1)
            with driver.holding("launch"):
                accepted = [asyncio.create_task(client.search(DIGITS[0]))]
                await client.until(1, "search_batch_size_count")
                accepted += [asyncio.create_task(client.search(row)) for row in DIGITS[1:12]]
                await client.until(11, "search_pending")
                refused = await client.search(DIGITS[0])
                assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
                late.write(b"}")  # It was let in while there was room.
                assert b" 503 " in await late_reader.readline()
                late.close()
                assert (await client.get("/health")).json()["status"] == "ok"
            for row, response in zip(DIGITS, await asyncio.gather(*accepted), strict=False):
                assert_nearest(response.json(), DIGITS, row, 10)
            assert await client.metric("search_batch_size_count") == 2
            assert await client.metric("search_requests_total", status="503") == 2

    @pytest.mark.cpu_driver
    async def test_clients_that_leave_midway_cost_the_device_nothing(self, index, driver, capfd):
        async with serving(index, max_in_flight=1) as client:
            with driver.holding("launch"):
                leaving = [await client.begin(DIGITS[0])]
                await client.until(1, "search_batch_size_count")
                leaving += [await client.begin(DIGITS[1], withheld) for withheld in (0, 0, 0, 50)]
                staying = asyncio.create_task(client.search(DIGITS[2]))
                await client.until(4, "search_pending")
                for _, writer in leaving:
                    writer.close()
                await client.until(5, "search_requests_total", status="499")
                assert await client.metric("search_pending") == 1
            assert_nearest((await staying).json(), DIGITS, DIGITS[2], 10)
            assert await client.metric("search_batch_size_sum") == 2
        assert capfd.readouterr().err == ""

    @pytest.mark.cpu_driver
    async def test_timeouts(self, index, driver):
        async with serving(index, timeout=0.1) as client:
            reader, writer = await client.begin(DIGITS[0], withheld=1)
            with driver.holding("launch"):
                # `begin` writes once. The limit could pass between httpx's head and its body.
                whole_reader, whole = await client.begin(DIGITS[0])
                assert b" 504 " in await whole_reader.readline()
            assert b" 408 " in await reader.readline()
            whole.close()
            writer.close()


@pytest.mark.once
@pytest.mark.cpu_driver
@pytest.mark.asyncio
async def test_a_failed_batch_passes_and_a_lost_device_is_unhealthy(
    device, tmp_path, driver, caplog
):
    async with serving(await load(device, tmp_path)) as client:
        driver.fail("zeCommandListAppendLaunchKernel")
        assert (await client.search(DIGITS[0])).status_code == 500
        await client.aclose()  # uvicorn closes the connection after an exception.
        async with Client(client.base_url.port) as client:
            assert_nearest((await client.search(DIGITS[0])).json(), DIGITS, DIGITS[0], 10)
            driver.fail("zeCommandListAppendLaunchKernel", "DEVICE_LOST")
            for _ in range(2):
                assert (await client.search(DIGITS[0])).status_code == 503
            health = await client.get("/health")
            assert (health.status_code, health.json()["status"]) == (503, "lost")
    assert not [record for record in caplog.records if record.name == "aioze"]


@pytest.mark.once
@pytest.mark.asyncio
async def test_refusals_keep_a_connection_in_step():
    """The protocol refuses plain searches itself, and only the application's answers are dated."""
    go = asyncio.Event()

    async def search(queries):
        await go.wait()
        return [Hits([0], [1.0])] * len(queries)

    def post(*headers, body=b'{"vector": [1]}', version=b"1.1"):
        lines = b"POST /search HTTP/" + version, b"Content-Length: %d" % len(body), *headers
        return b"\r\n".join((*lines, b"", body))

    async def exchange(*parts):
        """Wait for one answer after each part but the last, and then for the connection's end."""
        reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
        text = b""
        async with asyncio.timeout(PATIENCE):
            for part in parts[:-1]:
                writer.write(part)
                text += await reader.readuntil(b"}")
            writer.write(parts[-1])
            text += await reader.read()
        writer.close()
        return [(int(each[:3]), b"date:" in each) for each in text.split(b"HTTP/1.1 ")[1:]]

    health, close = b"GET /health HTTP/1.1\r\n\r\n", b"Connection: close"
    last = health[:-2] + close + b"\r\n\r\n"
    chunked = b"POST /search HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n\r\n"
    # An answer is its status, and whether it has a date.
    quick, slow, fine = (503, False), (503, True), (200, True)
    index = SimpleNamespace(name="", rows=1, dims=1, search=search, device_bytes=int, is_lost=bool)
    async with serving(index, max_pending=1, max_in_flight=1) as client:
        accepted = [asyncio.create_task(client.search(np.ones(1)))]
        await client.until(1, "search_batch_size_count")
        accepted.append(asyncio.create_task(client.search(np.ones(1))))
        await client.until(1, "search_pending")
        assert await exchange(post() + chunked + last) == [quick, quick, fine]
        assert await exchange(health + post() + last) == [fine, slow, fine]
        head = post(body=health).removesuffix(health)  # What follows is its body, not a request.
        assert await exchange(head, health + last) == [quick, fine]
        for other in post(close), post(version=b"1.0"), post(close, b"Expect: 100-continue"):
            assert await exchange(other) == [slow]
        assert await client.metric("search_requests_total", status="503") == 7
        early = await client.post("/search")
        late = await client.post("/search", headers={"Connection": "close"})
        assert "date" in late.headers and early.headers.items() < late.headers.items()
        assert early.json() == late.json() == {"detail": "the service is overloaded"}
        with mock.patch.object(client.server.config, "timeout_keep_alive", 0):
            assert await exchange(post()) == await exchange(head) == [quick]  # Idle ones close.
        go.set()
        assert [each.status_code for each in await asyncio.gather(*accepted)] == [200, 200]


@pytest.mark.once
@pytest.mark.asyncio
async def test_turns_stay_short_and_a_flood_of_retries_starves_no_search():
    """It calls the application itself, where a client takes exactly one turn to ask again."""

    async def search(queries):
        return [Hits([0], [1.0])] * len(queries)

    async def ask():
        body = [{"type": "http.request", "body": b'{"vector": [1]}'}]

        async def receive():
            read.extend(body)
            return body.pop() if body else await asyncio.Future()

        async def send(message):
            if "status" in message:
                statuses[message["status"]] += 1

        scope = {"type": "http", "method": "POST", "path": "/search"}
        await app(scope | {"headers": [], "query_string": b""}, receive, send)

    async def retry():
        while statuses[503] < 10_000:
            await ask()
            await asyncio.sleep(0)

    index = SimpleNamespace(rows=1, dims=1, search=search, device_bytes=int)
    app = create_app(index, Limits(max_pending=100, timeout=UNHURRIED))
    statuses, read = Counter(), []
    async with app.router.lifespan_context(app):
        await asyncio.gather(*(retry() for _ in range(400)))
        assert statuses.keys() == {200, 503} and statuses[200] > statuses[503] / 16
        statuses.clear()
        burst = asyncio.gather(*(ask() for _ in range(100)))
        while not burst.done():
            read.clear()
            await asyncio.sleep(0)
            assert len(read) <= 64  # what the device can have in flight
        assert statuses == {200: 100}


@pytest.mark.once
@pytest.mark.asyncio
async def test_unusable_files_and_options_are_named(device, tmp_path):
    holed = DIGITS.copy()
    holed[1500, 3] = np.nan
    for matrix, cause in (
        (DIGITS[0], r"shape \(64,\)"),
        (DIGITS[:0], r"shape \(0, 64\)"),
        (DIGITS.astype(complex), "complex128"),
        (DIGITS[:2].astype(object), "cannot read"),
        (holed, "row 1500"),
    ):
        with pytest.raises(UnusableEmbeddingsError, match=cause):
            await load(device, tmp_path, matrix)
    done = run_python(SERVICE, tmp_path / "missing.npy", "--max-wait=-1")
    assert done.returncode == 2 and "--max-wait must be 0, or positive" in done.stderr
    for workers in 1, 2:
        done = run_python(SERVICE, tmp_path / "missing.npy", "--port=0", f"--workers={workers}")
        assert (done.returncode, done.stderr[:18]) == (1, "error: cannot read")


@pytest.mark.once
@pytest.mark.asyncio
async def test_the_command_listens_on_loopback_and_shuts_down_gracefully(tmp_path):
    np.save(tmp_path / "digits.npy", DIGITS)
    command = [sys.executable, SERVICE, tmp_path / "digits.npy", "--port", "0"]
    command += ["--timeout", str(UNHURRIED), "--max-wait", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            url = httpx.URL(process.stdout.readline().split()[-1])
            assert url.host == "127.0.0.1"
            async with Client(url.port) as client:
                idle_reader, idle = await client.begin(DIGITS[0])
                reader, writer = await client.begin(DIGITS[5], withheld=1)
                await client.until(1, "search_requests_total", status="200")
                assert (await client.get("/health")).json()["rows"] == len(DIGITS)
            process.send_signal(signal.SIGTERM)
            await idle_reader.read()  # An idle connection is closed when the shutdown begins.
            writer.write(b"}")
            answer = (await reader.read()).partition(b"\r\n\r\n")[2]
            assert_nearest(json.loads(answer), DIGITS, DIGITS[5], 10)
            idle.close()
            writer.close()
            assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def workers_of(supervisor):
    found = set()
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            is_child = f"\nPPid:\t{supervisor.pid}\n" in status.read_text()
            if is_child and "spawn_main" in status.with_name("cmdline").read_text():
                found.add(int(status.parent.name))
        except OSError:
            pass  # It has ended meanwhile.
    return found


@pytest.mark.once
@pytest.mark.asyncio
async def test_workers_share_one_matrix_which_outlives_the_one_that_loaded_it(tmp_path):
    np.save(tmp_path / "digits.npy", DIGITS)
    command = [sys.executable, SERVICE, tmp_path / "digits.npy", "--port=0", "--workers=2"]
    command += [f"--timeout={UNHURRIED}", "--max-batch=1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            port = httpx.URL(process.stdout.readline().split()[-1]).port
            (tmp_path / "digits.npy").unlink()  # From here on, no worker can load a copy.
            first = workers_of(process)
            assert len(first) == 2
            for pid in first:
                os.kill(pid, signal.SIGKILL)
                assert f"worker {pid} ended with -9" in process.stderr.readline()
                async with Client(port) as client:  # After the second, only a new one can answer.
                    assert_nearest((await client.search(DIGITS[9])).json(), DIGITS, DIGITS[9], 10)
            async with Client(port) as client:
                assert 0 < await client.metric("search_device_bytes") < DIGITS.size * 4
            assert len(workers_of(process) - first) == 2
            process.terminate()
            # The pipe ends only when every worker has.
            assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")
        finally:
            process.kill()


@pytest.mark.once
def test_workers_end_with_a_supervisor_that_is_killed(tmp_path):
    np.save(tmp_path / "rows.npy", np.eye(3))
    command = [sys.executable, SERVICE, tmp_path / "rows.npy", "--port=0", "--workers=2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().startswith(b"Serving 3 x 3")
        finally:
            process.kill()
        # The pipes end only when every worker has.
        assert process.communicate(timeout=PATIENCE) == (b"", b"")
