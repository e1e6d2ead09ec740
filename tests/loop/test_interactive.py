"""aioze at a prompt: top-level `await`, reprs and logging."""

from importlib.util import find_spec

import pytest
from support import require, run_script

import aioze

pytestmark = pytest.mark.once


def test_a_device_lives_from_cell_to_cell_of_ipython(tmp_path):
    require(find_spec("IPython"), "IPython")
    script = """
        import logging
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in (
            "import aioze; device = await aioze.open_device()",
            "x = await device.zeros(4, 'int32')",
            "module = await device.compile('kernel void k(global int *x) { x[1] += 7; }')",
            "async def launch(): return device.launch(module['k'], 1, x)",
            "pending = await launch()",
            "await pending; print(await device.to_host(x))",
            "await device.aclose(); print(device)",
            "left_open = await aioze.open_device(); y = await left_open.zeros(4, 'int32')",
        ):
            shell.run_cell(cell).raise_error()
        logger = logging.getLogger("aioze")
        print(logger.handlers, logger.level, logger.propagate, logging.root.handlers)
    """
    result, device, logger = run_script(script, IPYTHONDIR=str(tmp_path)).splitlines()
    assert result == "[0 7 0 0]"
    assert device.endswith(" closed>")
    assert logger == "[] 0 True []"


def test_every_public_class_has_a_repr_of_its_own():
    classes = [kind for name in aioze.__all__ if isinstance(kind := getattr(aioze, name), type)]
    assert [kind for kind in classes if kind.__repr__ is object.__repr__] == []
