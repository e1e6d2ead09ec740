"""The array libraries that a model may be written in, behind one set of calls."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .._errors import UnsupportedError
from .._memory.cuda import Gpu
from .._memory.small_floats import NAMES, is_small_float, small_float
from .cuda_graphs import Capturer, cupy_capturer, torch_capturer


class ArrayLibrary:
    """The calls that a model needs of NumPy. Subclasses have those of the other libraries.

    They may block, so only worker threads make them.
    """

    name: ClassVar[str] = "numpy"

    def __init__(self, gpu: Gpu | None) -> None:
        """Import the library. Its arrays are on that NVIDIA GPU, or else on the host."""
        self.gpu = gpu
        try:
            self.module: Any = importlib.import_module(self.name)
        except ImportError as error:
            raise UnsupportedError(
                f"library={self.name!r} needs that package, which cannot be imported: {error}"
            ) from error

    def inference(self) -> AbstractContextManager[object]:
        """Return a context manager that turns gradients off in this thread."""
        return nullcontext()

    def is_array(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def dtype_of(self, array: Any) -> np.dtype[Any]:
        dtype: np.dtype[Any] = array.dtype
        return dtype

    def from_numpy(self, array: NDArray[Any]) -> Any:
        """Return a C-ordered copy as the library's array, which the function is free to change."""
        return np.array(array, order="C")

    def to_numpy(self, array: Any) -> NDArray[Any]:
        """Return the values, perhaps in the array's own memory, once the current stream is idle."""
        return np.asarray(array)

    # The remaining methods are called only on a GPU.

    def packed(self, array: Any) -> Any:
        """Return the array, or a copy, whose bytes on the GPU are its elements in C order."""
        raise NotImplementedError

    def random_state(self) -> object:
        """Return a value that changes whenever the library draws random numbers on the GPU."""
        return None

    def capturer(self) -> Capturer:
        """Return a capturer for graphs that never run together, and so may share memory."""
        raise NotImplementedError


class TorchLibrary(ArrayLibrary):
    name = "torch"

    def __init__(self, gpu: Gpu | None) -> None:
        super().__init__(gpu)
        if gpu is not None and not self.module.cuda.is_available():
            raise UnsupportedError("this build of PyTorch cannot use CUDA; install one that can")
        self._device = "cpu" if gpu is None else f"cuda:{gpu.ordinal}"
        self._dtypes: dict[object, np.dtype[Any]] = {}

    def inference(self) -> AbstractContextManager[object]:
        # Not inference_mode: a tensor that the function caches could never be changed outside it.
        manager: AbstractContextManager[object] = self.module.no_grad()
        return manager

    def is_array(self, value: object) -> bool:
        return isinstance(value, self.module.Tensor)

    def dtype_of(self, array: Any) -> np.dtype[Any]:
        if array.dtype not in self._dtypes:
            if (name := str(array.dtype).removeprefix("torch.")) in NAMES:
                dtype = small_float(name)
            else:
                dtype = self.module.empty(0, dtype=array.dtype, device="cpu").numpy().dtype
            self._dtypes[array.dtype] = dtype
        return self._dtypes[array.dtype]

    # PyTorch's NumPy calls do not know the small floats, so those travel as integers.

    def from_numpy(self, array: NDArray[Any]) -> Any:
        copy, torch = super().from_numpy(array), self.module
        if not is_small_float(copy.dtype):
            return torch.from_numpy(copy).to(self._device)
        bits = torch.from_numpy(copy.view(f"i{copy.itemsize}"))
        return bits.view(getattr(torch, copy.dtype.name)).to(self._device)

    def to_numpy(self, array: Any) -> NDArray[Any]:
        if is_small_float(dtype := self.dtype_of(array)):
            array = array.detach().view(getattr(self.module, f"int{8 * dtype.itemsize}"))
        values: NDArray[Any] = array.numpy(force=True).view(dtype)
        return values

    def packed(self, array: Any) -> Any:
        return array.detach().to(self._device).resolve_conj().resolve_neg().contiguous()

    def random_state(self) -> object:
        assert self.gpu is not None
        return self.module.cuda.default_generators[self.gpu.ordinal].get_offset()

    def capturer(self) -> Capturer:
        return torch_capturer(self.module)


class CuPyLibrary(ArrayLibrary):
    name = "cupy"

    def is_array(self, value: object) -> bool:
        return isinstance(value, self.module.ndarray)

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return self.module.asarray(super().from_numpy(array))

    def to_numpy(self, array: Any) -> NDArray[Any]:
        values: NDArray[Any] = array.get()
        return values

    def packed(self, array: Any) -> Any:
        return self.module.asarray(array, order="C")

    def capturer(self) -> Capturer:
        return cupy_capturer(self.module)


def library_named(name: object, on_nvidia: bool) -> type[ArrayLibrary]:
    kinds = {kind.name: kind for kind in (TorchLibrary, CuPyLibrary, ArrayLibrary)}
    if not isinstance(name, str) or name not in kinds:
        shown = repr(name[:40]) if isinstance(name, str) else type(name).__name__
        raise ValueError(f"library is 'torch', 'cupy' or 'numpy', not {shown}")
    if name == "cupy" and not on_nvidia:
        raise UnsupportedError("library='cupy' needs an NVIDIA GPU; use 'numpy' or 'torch' here")
    if name == "numpy" and on_nvidia:
        raise UnsupportedError("library='numpy' cannot run on an NVIDIA GPU; use 'cupy' there")
    return kinds[name]
