"""The image classification service: the real server, with real weights."""

import asyncio
import io
import json
import os
import re
import signal
import struct
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec

import httpx
import numpy as np
import pytest
from PIL import ExifTags, Image
from support import ROOT, require, run_python

pytestmark = [pytest.mark.once, pytest.mark.timeout(300)]

NAMES = "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "astronaut.png"
MAX_BYTES, MAX_PIXELS, MAX_PENDING = 2_000_000, 8_000_000, 16

PLAIN_PYTORCH = """
import json, sys, torch
from PIL import Image
from transformers import ConvNextImageProcessorPil, ResNetForImageClassification

prepare = ConvNextImageProcessorPil.from_pretrained("microsoft/resnet-50")
net = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
for path in sys.argv[1:]:
    with torch.no_grad():
        logits = net(**prepare(Image.open(path).convert("RGB"), return_tensors="pt")).logits[0]
    scores, classes = logits.softmax(0).topk(5)
    print(json.dumps([[net.config.id2label[int(c)], float(s)] for s, c in zip(scores, classes)]))
"""


def photo(name):
    return next(file for file in metadata.files("scikit-image") if file.name == name).locate()


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


async def post_all(url, bodies):
    async with httpx.AsyncClient(timeout=100, trust_env=False) as client:
        return await asyncio.gather(*(client.post(f"{url}/classify", content=x) for x in bodies))


async def check_photographs(url):
    paths = [photo(name) for name in NAMES]
    done = run_python("-c", PLAIN_PYTORCH, *paths)
    assert done.returncode == 0, done.stderr
    answers = await post_all(url, [path.read_bytes() for path in paths])
    for answer, line in zip(answers, done.stdout.splitlines(), strict=True):
        labels, scores = zip(*json.loads(line), strict=True)
        top = answer.json()
        assert [each["score"] for each in top] == pytest.approx(scores, abs=0.02)
        # In float16, labels with almost equal scores may change places.
        count = 5 if os.environ["AIOZE_DEVICE"].startswith("cpu") else 1
        assert tuple(each["label"] for each in top[:count]) == labels[:count]
    assert "cat" in answers[0].json()[0]["label"]


async def check_awkward_photographs(url):
    cat = Image.open(photo("chelsea.png")).convert("RGB")
    grey, sideways = cat.convert("L"), Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    hidden, blank = cat.convert("RGBA"), Image.new("RGB", cat.size, "white")
    hidden.putalpha(0)
    # After the orientation comes a resolution that is text, where a fraction belongs.
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    faulty = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    pairs = [
        (cat, encoded(cat.transpose(Image.Transpose.ROTATE_90), "PNG", exif=sideways)),
        (cat, encoded(cat.transpose(Image.Transpose.ROTATE_90), "PNG", exif=faulty)),
        (cat, encoded(cat.convert("RGBA"), "PNG")),
        (grey, encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "PNG")),
        (blank, encoded(hidden, "PNG")),
    ]
    for plain, awkward in pairs:
        first, second = (x.json()[0] for x in await post_all(url, [encoded(plain, "PNG"), awkward]))
        assert second == {"label": first["label"], "score": pytest.approx(first["score"], abs=0.01)}
    large = cat.resize((3000, 2000)).transpose(Image.Transpose.ROTATE_90)
    cats = [encoded(x, "JPEG") for x in (grey, cat.convert("CMYK"))]
    for answer in await post_all(url, [*cats, encoded(large, "JPEG", exif=sideways)]):
        assert "cat" in answer.json()[0]["label"]


async def check_refusals(url):
    statuses = {
        b"": 415,
        b"not an image": 415,
        encoded(Image.new("RGB", (8, 8)), "GIF"): 415,
        photo("rocket.jpg").read_bytes()[:5000]: 400,
        photo("coffee.png").read_bytes()[:5000]: 400,
        bytes(MAX_BYTES + 1): 413,
        encoded(Image.new("1", (MAX_PIXELS // 1000 + 1, 1000)), "PNG"): 413,
        encoded(Image.new("L", (60_000, 1)), "PNG"): 200,
        encoded(Image.new("L", (1, 70_000)), "PNG"): 413,
    }
    assert [x.status_code for x in await post_all(url, statuses)] == list(statuses.values())


async def check_overload(url):
    """Requests that withhold their bodies fill the service, until their clients leave."""
    head = b"POST /classify HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\nExpect: 100-continue"
    writers = []
    for _ in range(MAX_PENDING):
        reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(url).port)
        writer.write(head + b"\r\n\r\n")
        assert b" 100 " in await reader.readline()
        writers.append(writer)
    assert (await post_all(url, [b""]))[0].status_code == 503
    for writer in writers:
        writer.close()
        await writer.wait_closed()
    while (status := (await post_all(url, [b""]))[0].status_code) == 503:
        pass
    assert status == 415


@pytest.mark.asyncio
async def test_the_service():
    """This is a single test, since each of pytest's processes would need seconds for a server."""
    require(find_spec("torch") and find_spec("transformers"), "torch and transformers")
    limits = {"bytes": MAX_BYTES, "pixels": MAX_PIXELS, "pending": MAX_PENDING}
    command = [sys.executable, ROOT / "examples" / "classify_service", "--port=0"]
    command += (f"--max-{name}={value}" for name, value in limits.items())
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (started := re.search(r"running on (http://127\.0\.0\.1:\d+)", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            await check_photographs(started[1])
            await check_awkward_photographs(started[1])
            await check_refusals(started[1])
            await check_overload(started[1])
            process.send_signal(signal.SIGTERM)
            log = process.communicate(timeout=60)[1]
            assert "Application shutdown complete" in log and "Traceback" not in log, log
        finally:
            process.kill()
