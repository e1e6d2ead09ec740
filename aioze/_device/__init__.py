"""`Device` and `Queue`, which tie the layers below together.

`opening.py` has `open_device`, and `lifetime.py` holds what is open and releases it. `device.py`
puts the class together from its parts: `memory.py`, `pipes.py`, `programs.py` and `sharing.py`.
`images.py`, `interop.py` and `models.py` do the work of one method each, and load on first use.
`exit.py` and `strays.py` clean up at the exit of the process and after an interruption.
"""
