"""A process that compiles too many programs for Linux to keep."""

from pathlib import Path

import jax
import pytest

import jaxmdp as jm
from jaxmdp.support import mappings


def mapped():
    return Path("/proc/self/maps").read_text().count("\n")


@pytest.mark.skipif(not mappings._LIMIT.exists(), reason="Only Linux has the limit.")
def test_programs_are_dropped_only_near_the_limit_and_compile_again(tmp_path, monkeypatch):
    model, limit, traces = jm.MRP([[0, 1], [1, 0]], [3, 0]), tmp_path / "limit", []
    monkeypatch.setattr(mappings, "_LIMIT", limit)

    @jax.jit
    def kept(gamma):
        traces.append(gamma)
        return jm.values(model, gamma)

    def compile_another(room):
        limit.write_text(str(mapped() + room))
        mappings._check_once_in.cache_clear()
        assert jax.jit(lambda gamma: jm.values(model, gamma))(0.5).tolist() == [4, 2]

    compile_another(room=50_000)
    kept(0.5)
    compile_another(room=50_000)
    assert (kept(0.5).tolist(), len(traces)) == ([4, 2], 1)
    before = mapped()
    compile_another(room=5_000)
    assert mapped() < before
    assert (kept(0.5).tolist(), len(traces)) == ([4, 2], 2)
