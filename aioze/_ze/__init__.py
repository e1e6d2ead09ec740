"""The binding: Level Zero's handles and calls, with result codes turned into exceptions.

Everything here may block, so the layers above call it from worker threads.
"""
