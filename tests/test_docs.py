"""The examples in the README and the docs, the notebooks and the demo all run."""

import doctest
import re
import shlex

import pytest

from jaxdata._front.cli import main
from tests import processes
from tests.oracle import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
BLOCK = re.compile(r"^```(python|pycon|console)\n(.*?)^```", re.S | re.M)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    runner = doctest.DocTestRunner(optionflags=FLAGS)
    for kind, code in BLOCK.findall(page.read_text()):
        if kind == "python":
            exec(code, names)
        elif kind == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", code, re.M):
                assert main(shlex.split(command)[1:]) == 0
                assert doctest.OutputChecker().check_output(shown, capsys.readouterr().out, FLAGS)
        else:
            session = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
            assert runner.run(session, clear_globs=False).failed == 0
            names = session.globs


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", BLOCK.sub("", page.read_text())):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_notebooks(notebook, tmp_path):
    code = """
        import sys, nbclient, nbformat
        notebook = nbclient.execute(nbformat.read(sys.argv[1], 4), timeout=120)
        print(sum(bool(cell.get("outputs")) for cell in notebook.cells))
    """
    assert int(processes.run(code, notebook, cwd=tmp_path)) > 0


def test_the_demo():
    output = processes.run("import runpy; runpy.run_path('examples/demo.py', run_name='__main__')")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 2
    assert "Mesh {'data': 4, 'sequence': 2}" in output
    assert "All 300 batches are the same" in output
