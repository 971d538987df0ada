"""Subprocesses for tests, without the many seconds that a new interpreter spends on imports.

The `forked_python` fixture is a command prefix to use in place of `[sys.executable]`:

    subprocess.run([*forked_python, "-m", "lightning_bio", "fit", ...])

It takes `-m`, `-c` or a script. The process has the caller's streams, working directory and
environment, and signals reach it. But its libraries, ours included, are already imported, so it
cannot show what a command imports or what a variable changes at import time. `Popen.pid` is that of
a proxy, and the process leads a session of its own. Tests of those need `sys.executable`.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

SOCKET_VARIABLE = "LIGHTNING_BIO_TEST_FORK_SERVER"
SERVER_SCRIPT = Path(__file__).with_name("fork_server.py")
# The server's only other thread is that of Arrow's allocator, which supports forking.
SERVER_OPTIONS = ("-W", "ignore:This process:DeprecationWarning")
CLIENT_SCRIPT = Path(__file__).with_name("fork_client.py")


@contextmanager
def run_fork_server():
    """Run the fork server during the block. The xdist workers inherit its address."""
    with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
        socket_path = str(Path(directory, "socket"))
        os.environ[SOCKET_VARIABLE] = socket_path
        listener.bind(socket_path)
        listener.listen()
        command = [sys.executable, *SERVER_OPTIONS, SERVER_SCRIPT, str(listener.fileno())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            listener.close()  # so that clients fail, and do not block, if the server crashes
            yield


def get_forked_python_command():
    """Return the command prefix that runs Python arguments in a fork of the server."""
    return [sys.executable, "-IS", str(CLIENT_SCRIPT), os.environ[SOCKET_VARIABLE]]


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def run_server(command, url, **popen_options):
    """Run `command` during the block, which starts once the server responds at `url`."""
    with subprocess.Popen(
        command,
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        **popen_options,
    ) as server:
        try:
            _wait_until_responding(server, url)
            yield server
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def _wait_until_responding(server, url, timeout=300):
    deadline = time.monotonic() + timeout
    while True:
        try:
            urllib.request.urlopen(url, timeout=5).close()
            return
        except OSError:
            assert server.poll() is None, f"the server exited with code {server.returncode}"
            assert time.monotonic() < deadline, f"{url} did not respond within {timeout} s"
            time.sleep(0.2)
