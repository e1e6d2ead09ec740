"""The compiled parts: the cffi extension and the two bundled drivers."""
