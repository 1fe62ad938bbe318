"""A process that compiles too many programs for Linux to keep."""

import jax
import pytest

import jaxmdp as jm
from jaxmdp._src.support import mappings
from jaxmdp._src.support.mappings import MappingWatch, count_mappings


@pytest.mark.skipif(not MappingWatch().limit_file.exists(), reason="Only Linux has the limit.")
def test_programs_are_dropped_only_near_the_limit_and_while_it_helps(tmp_path, monkeypatch):
    model, limit, traces = jm.MRP([[0, 1], [1, 0]], [3, 0]), tmp_path / "limit", []
    monkeypatch.setattr(mappings, "watch", MappingWatch(limit))
    monkeypatch.setattr(mappings, "_PERIOD_SECONDS", 0)
    monkeypatch.setattr(mappings, "_WORTH_CLEARING", 500)

    @jax.jit
    def kept(gamma):
        traces.append(gamma)
        return jm.values(model, gamma)

    def compile_another(room):
        limit.write_text(str(count_mappings() + room))
        assert jax.jit(lambda gamma: jm.values(model, gamma))(0.5).tolist() == [4, 2]

    kept(0.5)
    compile_another(room=50_000)
    assert (kept(0.5).tolist(), len(traces)) == ([4, 2], 1)
    before = count_mappings()
    compile_another(room=5_000)
    assert count_mappings() < before
    assert (kept(0.5).tolist(), len(traces)) == ([4, 2], 2)
    compile_another(room=5_000)
    assert (kept(0.5).tolist(), len(traces)) == ([4, 2], 2)
