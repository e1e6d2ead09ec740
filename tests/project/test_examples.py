"""The examples and the documentation's code, run as a user would."""

import re
from importlib import metadata
from importlib.util import find_spec

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, features
from scipy import ndimage
from snippets import as_program, code_in
from support import ROOT, require, run_python

import aioze

PHOTOS = next(f for f in metadata.files("scikit-image") if f.name == "chelsea.png").locate().parent
PIPELINE = ROOT / "examples" / "photo_pipeline.py"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(code_in(page))
    if "FastAPI(" not in code  # The tutorial's service has a test of its own.
]


def read(path):
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)


def reference(image):
    """What the pipeline should make of the image, by SciPy. Alpha stays as it is."""
    planes = np.atleast_3d(image).astype(np.float64)
    for plane in np.moveaxis(planes, 2, 0)[:3]:
        blurred = ndimage.gaussian_filter(plane, 1.5, radius=5, mode="nearest")
        plane[:] = np.hypot(*(ndimage.sobel(blurred, axis, mode="nearest") for axis in (0, 1)))
    return np.minimum(planes, np.iinfo(image.dtype).max).reshape(image.shape)


def assert_matches_scipy(image, output):
    result = read(output)
    assert (result.shape, result.dtype) == (image.shape, image.dtype)
    # Half a step of rounding, and float32's error at the scale of the samples.
    assert np.abs(result - reference(image)).max() <= 0.5 + 4e-6 * np.iinfo(image.dtype).max


def test_the_pipeline_on_its_own_photographs(tmp_path):
    done = run_python(PIPELINE, "--trace", "trace.svg", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "trace.svg").read_text().count("<title>launch edges") == 14
    assert aioze.devices()[0].name in done.stdout
    assert re.search(r"Overlapped.* s; one at a time: .* s", done.stdout)
    assert "14/14" in done.stderr
    outputs = list((tmp_path / "edges").iterdir())
    assert len(outputs) == 14
    for output in outputs:
        (source,) = PHOTOS.glob(f"{output.stem}.*")
        assert_matches_scipy(read(source), output)


@pytest.mark.once
def test_the_pipeline_on_awkward_files(tmp_path):
    photo = read(PHOTOS / "chelsea.png")
    images = {
        "grey": photo[..., 0],
        "rgba": np.dstack([photo, photo[::-1, :, 0]]),
        "deep": photo.astype(np.uint16) * 257,
        "deep grey é": photo[..., 1].astype(np.uint16) * 200,
        "odd": photo[:101, :67],
        "dot": photo[:1, :1],
    }
    for name, image in images.items():
        cv2.imencode(".png", image)[1].tofile(tmp_path / f"{name}.png")
    cv2.imwrite(tmp_path / "odd.tiff", photo[:7, :3])
    cv2.imwrite(tmp_path / "huge.png", np.zeros((2000, 2000), np.uint8))
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    Image.fromarray(photo).save(tmp_path / "phone.jpg", exif=sideways)
    (tmp_path / "notes.png").write_text("not an image")
    (tmp_path / "blank.png").touch()
    bad = ["notes.png", "blank.png", "missing.png", "huge.png"]
    names = [*bad, *(f"{name}.png" for name in images), "odd.tiff", "phone.jpg"]
    done = run_python(PIPELINE, *names, "--memory-mib", 8, "--no-compare", cwd=tmp_path)
    assert done.returncode == 1
    assert sorted(re.findall(r"skipped (\S+):", done.stderr)) == sorted(bad)
    for name, image in images.items():
        assert_matches_scipy(image, tmp_path / "edges" / f"{name}.png")
    assert_matches_scipy(photo[:7, :3], tmp_path / "edges" / "odd-2.png")
    assert read(tmp_path / "edges" / "phone.png").shape == (451, 300, 3)


@pytest.mark.once
def test_the_pipeline_turns_every_format_upright(tmp_path):
    photo = Image.open(PHOTOS / "chelsea.png").convert("RGB").crop((100, 80, 148, 112))
    # For each orientation, how a camera that is held that way stores an upright scene.
    turns = "FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_90 TRANSVERSE ROTATE_270"
    lossless, lossy = ["png", "webp", "tiff"], ["jpg"]
    if "avif" in features.get_supported_modules() and cv2.haveImageWriter("any.avif"):
        lossy.append("avif")
    for orientation, turn in enumerate(turns.split(), 2):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        for suffix in lossless + lossy:
            path = tmp_path / f"{suffix}{orientation}.{suffix}"
            quality = {"quality": 100} if suffix in lossy else {"lossless": True}
            photo.transpose(Image.Transpose[turn]).save(path, exif=exif, **quality)
    done = run_python(PIPELINE, *tmp_path.iterdir(), "--no-compare", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    expected = reference(np.asarray(photo)[..., ::-1])
    for output in (tmp_path / "edges").iterdir():
        tolerance = 0.5 if output.stem[:-1] in lossless else 4
        assert np.abs(read(output) - expected).mean() <= tolerance, output.name


@pytest.mark.once
def test_the_pipeline_skips_an_image_that_would_fit_only_without_the_weights(tmp_path):
    cv2.imwrite(tmp_path / "exact.png", np.zeros((512, 2048), np.uint8))
    done = run_python(PIPELINE, "exact.png", "--memory-mib", 9, cwd=tmp_path)
    assert done.returncode == 1
    assert "skipped exact.png: it needs 9,437,184 bytes" in done.stderr


@pytest.mark.once
def test_the_short_examples():
    done = run_python(ROOT / "examples" / "first_await.py")
    assert done.stdout.endswith("[ 0.  1.  4.  9. 16. 25. 36. 49.]\n"), done.stderr
    done = run_python(ROOT / "examples" / "chain_vs_gather.py")
    assert re.findall(r"(\w+) +[\d.]+ ms", done.stdout) == ["chain", "queue", "gather"], done.stderr


@pytest.mark.once
@pytest.mark.parametrize("code", SNIPPETS)
def test_the_code_in_the_docs(code):
    if "import torch" in code:
        require(find_spec("torch"), "PyTorch (make torch)")
    done = run_python("-W", "error", "-c", as_program(code))
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.once
def test_the_tutorials_service_answers_concurrent_clients():
    service = code_in(ROOT / "docs" / "tutorial.md")[-1]
    clients = """
from httpx import ASGITransport, AsyncClient

async def ask():
    colours = np.random.default_rng(1).random((100, 3), np.float32)
    client = AsyncClient(transport=ASGITransport(app), base_url="http://test")
    async with lifespan(app), client:
        answers = await asyncio.gather(*(client.post("/match", json=c) for c in colours.tolist()))
        assert (await client.post("/match", json=[1, 2])).status_code == 422
    assert [answer.json() for answer in answers] == nearest(colours, PALETTE).tolist()

asyncio.run(ask())
"""
    done = run_python("-c", service + clients)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.once
def test_the_manual_stays_short():
    assert len(PAGES) <= 15
    assert sum(len(page.read_text().split()) for page in PAGES) <= 18_000
    assert max(code.count("\n") for code in code_in(ROOT / "docs" / "recipes.md")) < 30
