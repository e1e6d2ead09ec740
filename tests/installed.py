"""installed.py SOURCE tutorial|search|classify: runs one of these on the aioze that is installed.

SOURCE is a folder that holds docs/ and examples/. scripts/installs.sh runs this with the Python of
a new environment, in a scratch folder that it may write to.
"""

import io
import json
import os
import re
import struct
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
from PIL import Image
from snippets import as_program, code_in

PATIENCE = 300
WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ask_once(arguments, path, body):
    """Start a service with these arguments of Python, and return its answer to one POST."""
    command = [sys.executable, *arguments, "--port=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes) as service:
        log = ""
        try:
            while not (url := re.search(r"http://127\.0\.0\.1:\d+", log)):
                line = service.stdout.readline()
                assert line, "the service ended before it listened"
                log += line
            headers = {"Content-Type": "application/json"}
            request = urllib.request.Request(url[0] + path, body, headers)
            with WITHOUT_PROXY.open(request, timeout=PATIENCE) as response:
                return json.load(response)
        except BaseException:
            service.kill()
            print(log + service.stdout.read(), file=sys.stderr)
            raise
        finally:
            service.kill()


def tutorial(source):
    *snippets, service = code_in(source / "docs" / "tutorial.md")
    assert snippets
    for code in snippets:
        subprocess.run([sys.executable, "-c", as_program(code)], check=True, timeout=PATIENCE)
    Path("service.py").write_text(service)
    ids = ask_once(["-m", "uvicorn", "service:app"], "/match", b"[1, 0.5, 0]")
    assert len(set(ids)) == 3, ids


def search(source):
    np.save("rows.npy", np.eye(3))
    arguments = [source / "examples" / "search_service", "rows.npy"]
    answer = ask_once(arguments, "/search", b'{"vector": [0, 2, 0], "k": 1}')
    assert answer == {"ids": [1], "scores": [1]}, answer


def write_tiny_model(folder):
    """Write a ResNet that has no weights, which Transformers then fills in at random."""
    config = {"model_type": "resnet", "depths": [1], "hidden_sizes": [8], "layer_type": "basic"}
    config["id2label"] = {0: "cat", 1: "dog"}
    preparation = {"size": 32, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    header = json.dumps({"__metadata__": {"format": "pt"}}).encode()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(preparation))
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)


def classify(source):
    os.environ["HF_HUB_OFFLINE"] = "1"
    write_tiny_model(Path("model"))
    Image.new("RGB", (48, 40), "orange").save(png := io.BytesIO(), "PNG")
    arguments = [source / "examples" / "classify_service", "--model=model"]
    answer = ask_once(arguments, "/classify", png.getvalue())
    assert {each["label"] for each in answer} == {"cat", "dog"}, answer


if __name__ == "__main__":
    _, source, name = sys.argv
    {"tutorial": tutorial, "search": search, "classify": classify}[name](Path(source))
