"""A substitute for `python` that runs its arguments in a fork of `fork_server.py`.

Usage: `python fork_client.py SOCKET_PATH ARGUMENTS...`. It forwards signals and the exit code.
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path

FORWARDED_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def main():
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(sys.argv[1])
    request = {"arguments": sys.argv[2:], "cwd": str(Path.cwd()), "env": dict(os.environ)}
    socket.send_fds(connection, [json.dumps(request).encode()], [0, 1, 2])
    replies = connection.makefile()
    pid = int(replies.readline())
    for signal_number in FORWARDED_SIGNALS:
        signal.signal(signal_number, lambda number, _: os.kill(pid, number))
    exit_code = int(replies.readline())
    if exit_code < 0:
        if -exit_code in FORWARDED_SIGNALS:
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.raise_signal(-exit_code)
    sys.exit(exit_code)


if __name__ == "__main__":
    main()
