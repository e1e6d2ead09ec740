"""The examples and the documentation's code, run as a user would."""

import re
from importlib import metadata

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from support import ROOT, run_python

import aioze

PHOTOS = next(f for f in metadata.files("scikit-image") if f.name == "chelsea.png").locate().parent
PIPELINE = ROOT / "examples" / "photo_pipeline.py"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


def read(path):
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)


def reference(image):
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
    sideways[0x0112] = 6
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
def test_the_short_examples():
    done = run_python(ROOT / "examples" / "first_await.py")
    assert done.stdout.endswith("[ 0.  1.  4.  9. 16. 25. 36. 49.]\n"), done.stderr
    done = run_python(ROOT / "examples" / "chain_vs_gather.py")
    assert re.findall(r"(\w+) +[\d.]+ ms", done.stdout) == ["chain", "queue", "gather"], done.stderr


@pytest.mark.once
@pytest.mark.parametrize("code", SNIPPETS)
def test_the_code_in_the_docs(code):
    """A snippet is a whole program, or the body of a block that has opened `device`."""
    if "import aioze" not in code:
        body = "".join(f"        {line}\n" for line in code.splitlines())
        code = (
            "import asyncio, aioze, numpy as np\nasync def main():\n"
            f"    async with aioze.open_device() as device:\n{body}asyncio.run(main())"
        )
    done = run_python("-W", "error", "-c", code)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.once
def test_the_reference_has_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text()
    names = set(aioze.__all__)
    for kind in (
        aioze.Device,
        aioze.Queue,
        aioze.Buffer,
        aioze.Event,
        aioze.Kernel,
        aioze.Graph,
        aioze.Node,
    ):
        names |= {name for name in dir(kind) if not name.startswith("_")}
    assert not [name for name in names if not re.search(rf"`[^`]*\b{name}\b", text)]
