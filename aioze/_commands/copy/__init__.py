"""Copies. `choose.py` lists every path that one can take."""
