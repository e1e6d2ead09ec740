"""The headers that come with aioze, such as `<aioze/pipe.h>`."""

from pathlib import Path

from . import cache

FOLDER = Path(__file__).parent.parent / "include"


def with_bundled(source: str, options: list[str]) -> list[str]:
    """Return the options, with aioze's folder last on the include path if the source may need it.

    The cache reads all that a source includes, so these headers count in its key as any other.
    """
    included = cache.included_files(source, options)
    if included is None or any("aioze/" in text for text in (source, *included.values())):
        return [*options, f"-I{FOLDER}"]
    return options
