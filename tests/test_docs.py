"""Every example in the README and the docs runs, and every link between pages leads somewhere."""

import re
from pathlib import Path

import jax
import pytest

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROOT = Path(__file__).parent.parent
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_examples_run(page):
    """The blocks of a page share a namespace, and carry their own assertions."""
    namespace = {"__name__": "__main__"}
    # Under JAX's default settings, as a reader would run them.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for block in re.findall(r"^```python\n(.*?)^```", PAGES[page], re.S | re.M):
            if "import nnx" in block:
                # It reaches into JAX's internals, and can lag behind the newest release.
                pytest.importorskip("flax.nnx", exc_type=ImportError)
            exec(compile(block, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", PAGES[page])
    assert [target for target in targets if not ((ROOT / page).parent / target).exists()] == []
