"""MkDocs hooks: the README as the front page, the generated reference, and linked source files."""

import importlib
import pkgutil
import re
from pathlib import Path
from types import ModuleType

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import aioze

ROOT = Path(__file__).parent.parent
LINK = re.compile(r"(?<=\]\()(?!\w+:|#)[^)#\s]+")
"""The path in a Markdown link to a local file, without its anchor."""
LANGUAGES = {".py": "python", ".cl": "c", ".c": "c", ".sh": "sh"}


def reference(package: ModuleType) -> dict[str, str]:
    """Return a page for the package and one for each public module below it, by file name."""
    below = {each.name: each.ispkg for each in pkgutil.iter_modules(package.__path__)}
    entries = [f"::: {package.__name__}.{name}" for name in package.__all__ if name not in below]
    parts = f"# {package.__name__}", package.__doc__ or "", *entries
    pages = {f"api/{package.__name__}.md": "\n\n".join(parts)}
    for name, is_package in below.items():
        if not name.startswith("_"):
            path = f"{package.__name__}.{name}"
            # A plain module is not imported, since it may need an extra.
            plain = {f"api/{path}.md": f"# {path}\n\n::: {path}"}
            pages |= reference(importlib.import_module(path)) if is_package else plain
    return pages


def listing(path: Path) -> str:
    """Return a page that shows a source file, or all of those in a folder."""
    sources = (
        sorted(p for p in path.iterdir() if p.suffix in LANGUAGES) if path.is_dir() else [path]
    )
    return f"# {path.relative_to(ROOT)}\n" + "".join(
        f"\n````{LANGUAGES.get(p.suffix, 'text')} title='{p.name}'\n{p.read_text()}````\n"
        for p in sources
    )


def relink(page: Path, listings: dict[str, str]) -> str:
    """Return the page with links that work on the site. Linked sources are added to `listings`."""

    def target(link: re.Match[str]) -> str:
        path = (page.parent / link[0]).resolve()
        if path.is_relative_to(ROOT / "docs"):
            return str(path.relative_to(ROOT / "docs"))
        if path == ROOT / "README.md":
            return "index.md"
        if not path.exists():
            return link[0]  # MkDocs reports it.
        name = f"source/{'-'.join(path.relative_to(ROOT).parts)}.md"
        listings[name] = listing(path)
        return name

    return LINK.sub(target, page.read_text())


def on_files(files: Files, config: MkDocsConfig) -> Files:
    listings: dict[str, str] = {}
    pages = {"index.md": relink(ROOT / "README.md", listings)}
    for file in files.documentation_pages():
        file.content_string = relink(ROOT / "docs" / file.src_uri, listings)
    api = reference(aioze)
    for name, text in (pages | api | listings).items():
        files.append(File.generated(config, name, content=text))
    # The README's table gives the order of the pages.
    table = re.findall(r"^\| \[(.+?)\]\((\S+\.md)\)", pages["index.md"], re.MULTILINE)
    rest = {page.name for page in (ROOT / "docs").glob("*.md")} - {name for _, name in table}
    config.nav = [
        {"aioze": "index.md"},
        *({title: name} for title, name in table),
        *sorted(rest),
        {"API": list(api)},
    ]
    return files
