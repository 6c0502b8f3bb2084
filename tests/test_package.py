"""The package installs and runs outside the checkout, and its imports follow the layers."""

import os
import re
import subprocess
import sys

import pytest

from tests import processes
from tests.oracle import ROOT

LAYERS = {
    "base": set(),
    "storage": {"base"},
    "order": {"base"},
    "formats": {"base", "storage"},
    "datasets": {"base", "storage", "order", "formats"},
    "loading": {"base", "order", "datasets"},
    "front": {"base", "storage", "order", "formats", "datasets", "loading"},
}


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True, timeout=280)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_elsewhere(tmp_path, source):
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is not a git repository")
    site = tmp_path / "site"
    pip("install", "--no-deps", "--target", site, requirement)
    code = """
        import jaxdata as jd
        jd.write("s", [range(9)])
        print(jd.__file__, next(iter(jd.Loader(jd.load("s").windows(4), 2)))["targets"].sum())
    """
    output = processes.run(code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert output == f"{site / 'jaxdata/__init__.py'} 36\n"
    assert (site / "jaxdata/py.typed").exists()
    command = [site / "bin/jaxdata", "info", tmp_path / "s"]
    assert b"binidx" in subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(site)})


def test_imports_follow_the_layers():
    assert {path.name[1:] for path in ROOT.glob("jaxdata/_[a-z]*")} == set(LAYERS)
    for layer, allowed in LAYERS.items():
        for path in ROOT.glob(f"jaxdata/_{layer}/**/*.py"):
            code = path.read_text()
            assert set(re.findall(r"jaxdata\._(\w+)", code)) <= {layer, *allowed}, path
            assert layer == "loading" or not re.search(r"(import|from) jax\b", code), path
