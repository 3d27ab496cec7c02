"""Progress on standard error: bars on a terminal, plain lines in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Never, Protocol

from tqdm import tqdm


class Report(Protocol):
    def __call__(self, done: int, total: int, detail: str = "", /) -> None:
        """A `detail` takes the place of the usual estimate of the time left."""


_UNMEASURED = "{desc} [{elapsed}]"
_MEASURED = "{desc} {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}]"
_DETAILED = "{desc} {percentage:3.0f}%|{bar}| [{elapsed}{postfix}]"
_LOG_SECONDS = 15


def note(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    note(f"Warning: {message}")


@contextmanager
def step(description: str, *, shown: bool = True) -> Iterator[Report]:
    """Show one piece of long work, with a clock that runs even while it reports nothing."""
    if not shown:
        yield lambda *_: None
        return
    note(f"{description} ...")
    bar: tqdm[Never] = tqdm(desc=description, leave=False, disable=None, bar_format=_UNMEASURED)
    finished, began = threading.Event(), time.monotonic()

    said = ""

    def report(done: int, total: int, detail: str = "", /) -> None:
        nonlocal said
        bar.bar_format, bar.total, bar.n = _DETAILED if detail else _MEASURED, total, done
        bar.set_postfix_str(said := detail, refresh=False)
        if detail and done == total:
            note(f"{description}: {detail}")

    def draw() -> None:
        while not finished.wait(_LOG_SECONDS if bar.disable else 0.2):
            if not bar.disable:
                bar.refresh()
            else:
                done = f"{bar.n / bar.total:.0%}" if bar.total else "still running"
                note(
                    f"{description}: {done} after {time.monotonic() - began:.0f} s"
                    + f", {said}" * bool(said)
                )

    painter = threading.Thread(target=draw, daemon=True)
    painter.start()
    try:
        yield report
    finally:
        finished.set()
        painter.join()
        bar.close()


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
