"""The benchmark behind `aioze bench`."""
