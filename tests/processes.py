"""Runs Python in real processes."""

import subprocess
import sys
import textwrap

from tests.oracle import ROOT


def start(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **{"cwd": ROOT, **pipes, **options})


def finish(process, status=0, timeout=180):
    """The output and the error output of a process that must end in time, with this status."""
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, f"{output}\n{errors}"
    return output, errors


def run(code, *arguments, **options):
    return finish(start(code, *arguments, **options))[0]
