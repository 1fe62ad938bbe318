"""The package as a user receives it."""

import os
import shutil
import subprocess
import sys
import zipfile

from tests.test_docs import ROOT, python_blocks

WITHOUT_EXTRAS = """
import sys
import jax
before = dict(jax.config.values)
import jaxmdp as jm
assert before.items() <= dict(jax.config.values).items()
extras = dict.fromkeys(["matplotlib", "gymnasium", "pandas"])
assert not extras.keys() & sys.modules.keys()
sys.modules.update(extras)
grid = jm.examples.gridworld(["SG"])
for call in (jm.plot.values, lambda *_: jm.from_gymnasium(None)):
    try:
        call(grid, [1, 0])
    except ImportError as error:
        print(error)
"""


def run(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_wheel_runs_the_readme_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "jaxmdp", source / "jaxmdp")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run("-c", "import setuptools.build_meta as backend; backend.build_wheel('dist')", cwd=source)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "jaxmdp" / "py.typed").exists()
    script = python_blocks(ROOT / "README.md")[0] + "print(jm.__file__)"
    environment = {**os.environ, "PYTHONPATH": str(site), "MPLBACKEND": "Agg"}
    assert str(site) in run("-c", script, cwd=tmp_path, env=environment)


def test_it_imports_without_extras_and_names_the_one_that_a_call_needs():
    printed = run("-c", WITHOUT_EXTRAS, cwd=ROOT)
    for extra in ("plot", "gymnasium"):
        assert f"jaxmdp[{extra}]" in printed
