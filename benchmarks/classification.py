"""Benchmark examples/classify_service beside the same service on eager PyTorch."""

import argparse
import asyncio
import gc
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import ray_cluster
import search_load as load
from PIL import Image
from search_service import measure_speeds, running

START_SECONDS = 300  # how long a server may take to start
HERE = Path(__file__).parent
SERVICE, PEER = HERE.parent / "examples" / "classify_service", HERE / "classify_peer.py"
PEERS = {
    "1": "eager, 1 thread",
    "2": "eager, 2 threads",
    "4": "eager, 4 threads",
    "ray": "Ray Serve",
    "none": "no model",
}
"""The title of each KIND that classify_peer.py takes."""


def write_random_resnet(folder: Path) -> None:
    from transformers import ResNetConfig, ResNetForImageClassification

    ResNetForImageClassification(ResNetConfig(num_labels=1000)).save_pretrained(folder)
    settings = {"size": 224, "crop_pct": 0.875, "image_mean": [0.45] * 3, "image_std": [0.23] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def jpeg(seed: int, size: tuple[int, int]) -> bytes:
    """Return an image of smooth noise, which compresses about as well as a photograph."""
    coarse = np.random.default_rng(seed).integers(0, 256, (size[1] // 8, size[0] // 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize(size).save(file, "JPEG", quality=85)
    return file.getvalue()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def first_answers(
    name: str, process: subprocess.Popen[str], port: int, messages: list[bytes]
) -> list[list[float]]:
    """Wait until a server answers, and return the top five scores that it gives each image."""
    deadline, cause = time.monotonic() + START_SECONDS, ""
    while process.poll() is None and time.monotonic() < deadline:
        try:
            bodies = asyncio.run(load.fetch_all(port, messages))
        except (OSError, EOFError, RuntimeError, ValueError) as error:
            # The ValueError comes from Ray, whose 404 before its start has no Content-Length.
            cause = f": {error}"
            time.sleep(0.2)
        else:
            return [[each["score"] for each in json.loads(body)] for body in bodies]
    sys.exit(f"{name} did not start{cause}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default, ResNet-50 with random weights")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["1", "4", "none"])
    parser.add_argument("--clients", nargs="+", type=int, default=[4, 16, 64])
    parser.add_argument("--size", nargs=2, type=int, default=[500, 375], help="of the images")
    parser.add_argument("--seconds", type=float, default=4, help="for each figure")
    args = parser.parse_args()
    if "ray" in args.peers and not ray_cluster.is_isolated():
        os.execvp("unshare", [*ray_cluster.UNSHARE, sys.executable, *sys.argv])
    messages = [load.request("/classify", jpeg(seed, tuple(args.size))) for seed in range(8)]
    print(f"{os.cpu_count()} cores; JPEGs of {len(messages[0]) >> 10} KiB")

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if args.model is None:
            write_random_resnet(Path(folder))
        if "ray" in args.peers:
            cluster = stack.enter_context(ray_cluster.running(num_cpus=os.cpu_count(), num_gpus=1))
            os.environ["RAY_ADDRESS"] = cluster.address
        commands = {"aioze": [SERVICE]} | {PEERS[kind]: [PEER, kind] for kind in args.peers}
        ports = {name: free_port() for name in commands}
        servers = {}
        for name, command in commands.items():
            options = f"--model={args.model or folder}", f"--port={ports[name]}"
            servers[name] = stack.enter_context(running(*command, *options))
        scores = {name: first_answers(name, servers[name], ports[name], messages) for name in ports}
        for name, top in scores.items():
            if name != PEERS["none"] and not np.allclose(top, scores["aioze"], rtol=0, atol=0.05):
                sys.exit(f"{name} and aioze disagree")
        gc.freeze()
        for clients in args.clients:
            measure_speeds(ports, messages, clients, args.seconds)


if __name__ == "__main__":
    main()
