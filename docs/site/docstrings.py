"""A Griffe extension that reads docstrings as sgdx writes them."""

import re
from typing import Any

import griffe

# Markdown would take an unfenced example for a quotation.
EXAMPLE = re.compile(r"^>>>.*?(?=\n\n|\Z)", re.M | re.S)
# Arguments that share a description may run over several lines.
NAMES = re.compile(r"^( {4}\w+,(?: \w+,)*)\n {4}", re.M)


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = obj.docstring.value
            while NAMES.search(text):
                text = NAMES.sub(r"\1 ", text)
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", text)
