"""What a forked process needs of the tests. Importing `helpers` would cost each of them a second."""

import multiprocessing.forkserver
import sys
from functools import partial

from seqlab.harness import processes
from seqlab.harness.cli import main

_SERVER = multiprocessing.forkserver._forkserver


def run_command(arguments):
    sys.argv = ["seqlab", *arguments]
    main()


def start_sharing_the_server(start, work, *arguments):
    """`processes.start`. The new process then forks its own from this one's server, and need not wait for another."""
    processes.start_fork_server()
    server = {name: value for name, value in vars(_SERVER).items() if name.endswith(("address", "authkey"))}
    return start(partial(_with_server, server, work), *arguments)


def _with_server(server, work):
    vars(_SERVER).update(server, ensure_running=lambda: None)
    processes.start_fork_server = lambda: None
    work()
