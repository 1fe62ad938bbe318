"""Every Python block of the README and the manual runs, a page at a time, in default float32."""

import re
from pathlib import Path

import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest

import jaxmdp as jm

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, float32, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    names = {}
    for block in python_blocks(page):
        exec(compile(block, page.name, "exec"), names)
    plt.close("all")
    assert not jax.config.jax_enable_x64
    if page.name == "README.md":
        # The mean time for the queue to grow from k to k + 1 is ((7/3)^(k + 1) − 1) / 0.4.
        exact = sum(((7 / 3) ** (k + 1) - 1) / 0.4 for k in range(50))
        assert f"{exact:.4e}" == f"{names['ours']:.4e}" == "1.0960e+19"
        assert not exact / 100 < names["plain"] < exact * 100


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in jm.__all__ if not re.search(rf"`(jm\.)?{name}\b", reference)] == []
