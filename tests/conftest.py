import os

import jax
import numpy as np
import pytest

# Several CPU devices, for the tests that split work over a mesh.
jax.config.update("jax_num_cpu_devices", 3)
# Nearly all of the suite's time is compilation, and this halves it. Subprocesses inherit it.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"


@pytest.fixture(autouse=True)
def float64():
    """Tests run in float64 unless they ask for `float32` or `either_float`."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module")
def optimized():
    """XLA's optimisations, which can reorder arithmetic, on for a module as they are for users."""
    jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def float32(float64):
    with jax.enable_x64(False):
        yield


@pytest.fixture(
    params=[np.float32, pytest.param(np.float64, marks=pytest.mark.thorough)],
    ids=["float32", "float64"],
)
def either_float(request, float64):
    """Runs a test in both floats, and gives the relative accuracy that values should have."""
    with jax.enable_x64(request.param == np.float64):
        yield 1e-9 if request.param == np.float64 else 1e-6
