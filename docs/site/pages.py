"""MkDocs hooks: the README as the front page, and a reference page for each public module."""

import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.structure.files import File, Files

import sgdx

ROOT = Path(__file__).parents[2]


def reference(module: ModuleType) -> Iterator[tuple[str, str]]:
    """The name and page of a module and of each module in its `__all__`."""
    # What a port passes on unchanged is documented by its own library.
    members = {name: getattr(module, name) for name in module.__all__}
    own = {name: x for name, x in members.items() if _home(x).partition(".")[0] == "sgdx"}
    modules = [x for x in own.values() if isinstance(x, ModuleType)]
    names = sorted((name for name, x in own.items() if x not in modules), key=str.lower)
    blocks = [
        f"::: {module.__name__}\n    options: {{members: false, heading_level: 1}}",
        *(f"- [`{x.__name__}`]({x.__name__}.md)" for x in modules),
        *(f"::: {module.__name__}.{name}" for name in names),
    ]
    yield module.__name__, "\n\n".join(blocks)
    for child in modules:
        yield from reference(child)


def _home(x: Any) -> str:
    return x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", "")


def on_config(config: Any) -> None:
    """The pages come in the order of the README's table of them, and any others after those."""
    listed = re.findall(r"\]\(docs/(\S+?\.md)\)", _read("README.md").partition("## Manual")[2])
    docs = Path(config.docs_dir)
    found = sorted(page.relative_to(docs).as_posix() for page in docs.rglob("*.md"))
    pages = list(dict.fromkeys(listed + found))
    config.nav = [
        "index.md",
        {"Manual": [page for page in pages if "/" not in page]},
        {"API reference": [{name: f"api/{name}.md"} for name, _ in reference(sgdx)]},
        {"Experiments": [page for page in pages if "/" in page]},
        "CHANGELOG.md",
    ]


def on_files(files: Files, config: Any) -> None:
    pages = {"index.md": _read("README.md"), "CHANGELOG.md": _read("CHANGELOG.md")}
    pages |= {f"api/{name}.md": text for name, text in reference(sgdx)}
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text.replace("](docs/", "](")))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """In the site, the project's root and its docs are one folder."""
    markdown = re.sub(r"\]\(((?:\.\./)*)\.\./(README|CHANGELOG)\.md", r"](\1\2.md", markdown)
    return re.sub(r"\]\(((?:\.\./)*)README\.md", r"](\1index.md", markdown)


def _read(name: str) -> str:
    return (ROOT / name).read_text("utf-8")
