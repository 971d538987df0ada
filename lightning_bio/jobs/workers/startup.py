"""Initializing a local worker process. This module imports no large library, so it runs at once."""

import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection, wait


def initialize_process(parent_connection: Connection | None = None) -> None:
    """Leave Ctrl-C to the parent process, and exit when the parent does.

    Args:
        parent_connection: The read end of a pipe whose write end only the parent holds. A forked
            process has such a pipe from `multiprocessing` already.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # loky sets itself as the start method, with which a DataLoader cannot start its workers.
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    threading.Thread(target=_exit_with_parent, args=(parent_connection,), daemon=True).start()


def _exit_with_parent(parent_connection: Connection | None) -> None:
    """Wait until `parent_connection` closes or the parent exits, then exit.

    An orphan would keep writing checkpoints into the runs that a later command resumes.
    """
    if parent_connection is not None:
        wait([parent_connection])
    elif parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)
