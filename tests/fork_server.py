"""A server that imports the libraries once, and forks a Python process for each client.

Usage: `python fork_server.py LISTENER_DESCRIPTOR`. It exits when its standard input closes.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

PRELOADED_MODULES = (
    # This counts as a user's module, so a command does not exit early. That would skip the exit
    # handlers of the other modules, which are registered before the command's own.
    "fork_client",
    "lightning_bio.cli.commands",
    "lightning_bio.cli.listing",
    "matplotlib.figure",
    "mlflow.pyfunc",
    "mlflow.store.tracking.sqlalchemy_store",
    "onnxscript",
    "sklearn.datasets",
    "torch._dynamo",
)
MAX_REQUEST_BYTES = 1 << 20


def wait_for_client(listener):
    """Return once `listener` has a pending connection, or exit if the test session has ended."""
    readable, _, _ = select.select([listener, sys.stdin], [], [])
    if sys.stdin in readable:
        os._exit(0)


def serve_clients(listener):
    """Fork for each connection to `listener`. Only the forks return, each with its connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reaps the forks
    while True:
        wait_for_client(listener)
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()


def supervise_process(pid, connection):
    """Send the client `pid` and later its exit code. Kill the process if the client is killed."""

    def kill_on_disconnect():
        with suppress(OSError):
            connection.recv(1)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_on_disconnect, daemon=True).start()
    with suppress(OSError):
        connection.sendall(f"{pid}\n".encode())
        _, wait_status = os.waitpid(pid, 0)
        connection.sendall(f"{os.waitstatus_to_exitcode(wait_status)}\n".encode())
    os._exit(0)


def adopt_client_state(request, descriptors):
    """Take over the client's standard streams, working directory and environment.

    `descriptors` are the file descriptors of the streams, and `request` holds the other state.
    """
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for standard_descriptor, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard_descriptor)
        os.close(descriptor)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False, errors="backslashreplace")
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.path[:1] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))


def run_arguments(arguments):
    """Run `arguments` (`-m MODULE`, `-c CODE` or a script) as `__main__`, as Python would."""
    if arguments[0] == "-m":
        sys.path.insert(0, str(Path.cwd()))
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.path.insert(0, "")
        sys.argv = ["-c", *arguments[2:]]
        module = type(sys)("__main__")
        sys.modules["__main__"] = module
        exec(arguments[1], vars(module))
    else:
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def main():
    exit_code = 1

    # Registered first, this runs after all other exit handlers. Finalizing the modules is slow.
    @atexit.register
    def exit_immediately():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_code)

    listener = socket.socket(fileno=int(sys.argv[1]))
    wait_for_client(listener)  # a session that needs no process pays for no imports
    gc.disable()
    for name in PRELOADED_MODULES:
        import_module(name)
    gc.freeze()
    gc.enable()

    connection = serve_clients(listener)
    message, descriptors, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 3)
    if pid := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        supervise_process(pid, connection)
    connection.close()
    request = json.loads(message)
    adopt_client_state(request, descriptors)
    try:
        run_arguments(request["arguments"])
        exit_code = 0
    except SystemExit as error:
        exit_code = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise


if __name__ == "__main__":
    main()
