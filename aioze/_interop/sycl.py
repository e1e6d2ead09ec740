"""Waits on the host for the libraries that run on SYCL, whose queues aioze cannot join."""

from .streams import imported


def wait_for_sycl(result: object) -> None:
    """Block until PyTorch's current XPU stream, and the queues of the result's arrays, are idle."""
    torch = imported("torch")
    if torch is not None and hasattr(torch, "xpu") and torch.xpu.is_initialized():
        torch.xpu.current_stream().synchronize()
    if (dpctl := imported("dpctl")) is not None:
        for each in result if isinstance(result, tuple | list) else (result,):
            if isinstance(queue := getattr(each, "sycl_queue", None), dpctl.SyclQueue):
                queue.wait()
