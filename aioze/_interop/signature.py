"""The shapes and dtypes that a model takes and gives."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Form(NamedTuple):
    """The shape and the dtype of one input or result."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def with_rows(self, rows: int | None) -> Form:
        """Return the form with that many rows. None stands for a model that takes no batches."""
        return self if rows is None else Form((rows, *self.shape[1:]), self.dtype)

    def check(self, value: Any, role: str) -> None:
        if value.shape != self.shape:
            raise ValueError(f"{role} has shape {value.shape}, and the model's is {self.shape}")
        if value.dtype != self.dtype:
            raise TypeError(f"{role} has dtype {value.dtype}, and the model's is {self.dtype}")

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


class ModelSignature(NamedTuple):
    """The forms of a model's inputs and results. With batch sizes, their first axis may vary."""

    inputs: tuple[Form, ...]
    results: tuple[Form, ...]
    gives_tuple: bool
    batch_sizes: tuple[int, ...]
    """In ascending order. Without any, the first axis is as fixed as the others."""

    def rows_of(self, inputs: Sequence[Any]) -> int | None:
        """Check the inputs, and return their number of rows, or None without batch sizes."""
        if len(inputs) != len(self.inputs):
            wanted = f"{len(self.inputs)} input{'s' * (len(self.inputs) != 1)}"
            raise TypeError(f"the model takes {wanted}, not {len(inputs)}")
        rows = None
        if self.batch_sizes:
            shape, most = inputs[0].shape, self.batch_sizes[-1]
            if not shape or shape[0] > most:
                raise ValueError(
                    f"input 0 has shape {shape}, and the model takes batches of up to {most}; "
                    "split the batch, or capture with larger batch_sizes"
                )
            rows = int(shape[0])
        for at, (form, value) in enumerate(zip(self.inputs, inputs, strict=True)):
            form.with_rows(rows).check(value, f"input {at}")
        return rows

    def check_outs(self, outs: Sequence[Any], rows: int | None) -> None:
        if len(outs) != len(self.results):
            raise ValueError(f"out has {len(outs)} arrays, and the model gives {len(self.results)}")
        for at, (form, value) in enumerate(zip(self.results, outs, strict=True)):
            form.with_rows(rows).check(value, f"out[{at}]" if self.gives_tuple else "out")

    def check_results(self, forms: Sequence[Form], rows: int | None) -> None:
        expected = [form.with_rows(rows) for form in self.results]
        if list(forms) != expected:
            rule = "one row for each of the batch" if self.batch_sizes else "the same each time"
            raise ValueError(
                f"the function returned {', '.join(map(str, forms))} in place of "
                f"{', '.join(map(str, expected))}; a model's results have fixed dtypes and shapes: "
                f"{rule}"
            )

    def padded(self, rows: int | None) -> int | None:
        """Return the smallest batch size that holds so many rows."""
        return None if rows is None else self.batch_sizes[bisect_left(self.batch_sizes, rows)]
