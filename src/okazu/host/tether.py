"""Run a command for only as long as a pipe stays open: `tether.py FD COMMAND...`.

The pipe closes when its owner dies, even by SIGKILL, and the whole process group then ends.
This file runs as a script, with the standard library alone.
"""

import os
import signal
import subprocess
import sys
import threading
import time

GRACE_SECONDS = 3


def main() -> None:
    # BentoML signals the worker's children along with the worker, which would end the engine
    # before the last answers. A handler, unlike SIG_IGN, is not passed on to the command.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        command = subprocess.Popen(sys.argv[2:], close_fds=False)
    except OSError as error:
        sys.exit(f"error: cannot run {sys.argv[2]}: {error.strerror}")
    released = threading.Event()

    def watch() -> None:
        os.read(int(sys.argv[1]), 1)
        released.set()
        os.killpg(0, signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    status = command.wait()
    if released.is_set():
        os.killpg(0, signal.SIGKILL)
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
