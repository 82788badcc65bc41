"""The examples in the docs, so that a test runs what a reader would copy."""

import re
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).parents[3]


def block(page: str, heading: str, language: str) -> str:
    """Returns the first fenced block in `language` after the line `heading` of `docs/<page>`."""
    text = f"\n{(ROOT / 'docs' / page).read_text()}".partition(f"\n{heading}\n")[2]
    found = re.search(f"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    assert found, f"docs/{page} has no {language} block after {heading!r}"
    return found[1]


def localised(example: str, addresses: Mapping[str, str]) -> str:
    """Puts a test's own addresses into an example, and fails if a made-up host is left."""
    for theirs, ours in addresses.items():
        assert theirs in example, f"{theirs} is no longer in:\n{example}"
        example = example.replace(theirs, ours)
    assert not re.search(r"^[^#\n]*\.(example\.com|internal)", example, re.MULTILINE), example
    return example
