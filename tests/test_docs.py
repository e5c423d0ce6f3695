"""Every example in the README and the docs runs, and every link between pages leads somewhere."""

import os
import re
import socket
import subprocess
import sys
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


def test_two_processes_train_one_model():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, ROOT / "docs/examples/two_processes.py", f"--port={port}"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True, env=environment)
        for rank in "01"
    ]
    try:
        # Gloo prints to the same stream.
        printed = [process.communicate(timeout=180)[0] for process in processes]
        outputs = [re.search(r"\d+ of 16.*", text)[0] for text in printed]
    finally:
        for process in processes:
            process.kill()
    assert outputs[0] == outputs[1]
    assert outputs[0].startswith("8 of 16") and float(outputs[0].split()[-1]) < 0.01
