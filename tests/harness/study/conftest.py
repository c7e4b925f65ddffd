import io
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import NamedTuple

import pytest

from seqlab.harness import processes
from seqlab.harness.cli import main

from forked import start_sharing_the_server


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_seqlab(*arguments, expected_status=0):
    """Run `seqlab ...` in this process, and assert its exit status."""
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    stderr = io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
        patch.setattr(sys, "argv", ["seqlab", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
    assert exit_info.value.code == expected_status, stderr.getvalue()
    return CommandResult(exit_info.value.code, stdout.buffer.getvalue().decode(), stderr.getvalue())


@pytest.fixture(scope="session")
def enter_project(isolated, tmp_path_factory):
    """Return a context manager in which a module-scoped fixture can run studies.

    It changes to a new directory, and yields `run_seqlab`. The `command` fixture is limited to one test.
    """

    @contextmanager
    def enter():
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path_factory.mktemp("project"))
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(processes, "start_process", partial(start_sharing_the_server, processes.start_process))
            yield run_seqlab

    return enter
