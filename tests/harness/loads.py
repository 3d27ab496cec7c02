"""Keep a server busy while a test changes it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def under_load(users, work, pause=0.05):
    """What `work` returned or raised, with the time at which each call began."""
    done, results = threading.Event(), []

    def user():
        while not done.is_set():
            began = time.monotonic()
            try:
                results.append((began, work()))
            except Exception as error:
                results.append((began, error))
            time.sleep(pause)

    with ThreadPoolExecutor(users) as pool:
        for _ in range(users):
            pool.submit(user)
        try:
            yield results
        finally:
            done.set()
