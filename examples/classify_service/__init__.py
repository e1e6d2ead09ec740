"""An image classification service. `__main__.py` is all of it."""
