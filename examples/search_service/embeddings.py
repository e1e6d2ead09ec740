"""The host's side of the kernels: the matrix, queries and answers in their layouts."""

from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

GROUP, ROWS, TILE = 256, 4, 8  # The head of kernels.cl explains these, and the blocks.
BLOCK = GROUP * ROWS
KERNELS = Path(__file__).with_name("kernels.cl").read_text()
OPTIONS = f"-DGROUP={GROUP}", f"-DROWS={ROWS}", f"-DTILE={TILE}"


class UnusableEmbeddingsError(Exception):
    """The file does not hold a matrix that can be searched."""


class Query(NamedTuple):
    """A search for the `k` rows that are nearest to `vector`, which has unit length."""

    vector: Array
    k: int


class Hits(NamedTuple):
    ids: list[int]
    scores: list[float]


def divide_up(total: int, part: int) -> int:
    return -(-total // part)


def load(path: Path) -> Array:
    """Map the file, so that a matrix needs no room in the host's memory."""
    try:
        matrix: Array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise UnusableEmbeddingsError(f"cannot read {path} as a .npy file: {error}") from error
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind not in "fiu":
        raise UnusableEmbeddingsError(
            f"{path} holds {matrix.dtype} of shape {matrix.shape}, not a matrix of real numbers"
        )
    if len(matrix) > 2**31 - BLOCK:
        raise UnusableEmbeddingsError(f"{path} has more rows than a 32-bit id can name")
    return matrix


def normalize(rows: Array) -> Array:
    """Return the rows, which must be finite, scaled to unit length. A row of zeros stays so."""
    rows = np.array(rows, np.promote_types(rows.dtype, np.float64))
    # Squaring could overflow or underflow, so each row is first divided by its largest magnitude.
    peaks = np.abs(rows).max(axis=1, keepdims=True)
    rows /= np.where(peaks > 0, peaks, 1)
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(min=1)[:, None]
    return rows


def read_block(matrix: Array, block: int) -> Array:
    """Return one block of rows, scaled to unit length, as [dimension][row]."""
    rows = matrix[block * BLOCK : (block + 1) * BLOCK]
    if not (finite := np.isfinite(rows).all(axis=1)).all():
        row = block * BLOCK + int(finite.argmin())
        raise UnusableEmbeddingsError(f"row {row} has a number that is not finite")
    packed = np.zeros((matrix.shape[1], BLOCK), np.float32)
    packed[:, : len(rows)] = normalize(rows).T
    return packed


def pack(queries: list[Query]) -> Array:
    """Return the queries' vectors, padded with zeros to whole tiles."""
    vectors = np.zeros((divide_up(len(queries), TILE) * TILE, queries[0].vector.size), np.float32)
    vectors[: len(queries)] = [query.vector for query in queries]
    return vectors


def unpack(queries: list[Query], ids: Array, scores: Array) -> list[Hits]:
    """Cut each query's answer to its own k, since a batch is searched for its largest k."""
    return [
        Hits(ids[i, : query.k].tolist(), scores[i, : query.k].tolist())
        for i, query in enumerate(queries)
    ]
