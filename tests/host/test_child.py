import sys
import time

import pytest

from okazu.host.child import Child


def started(code):
    child = Child([sys.executable, "-uc", f"import os, time; print('error: an old one'); {code}"])
    while not child.lines:
        time.sleep(0.01)
    return child


def test_a_kill_is_named_when_it_is_noticed_before_the_process_has_gone():
    error = started("time.sleep(0.1); os.kill(os.getpid(), 9)").failure("It died", "Try again.")
    assert str(error) == "It died: it was killed, as happens when memory runs out. Try again."


@pytest.mark.parametrize("name", ["SIGILL", "SIGSEGV", "SIGBUS", "SIGFPE"])
def test_a_crash_is_named(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # It may leave a core file.
    child = started(f"import signal; os.kill(os.getpid(), signal.{name})")
    expected = f"It died (it crashed with {name}):\n  error: an old one\nTry again."
    assert str(child.failure("It died", "Try again.")) == expected


def test_our_own_kill_of_a_hung_process_is_not_blamed_on_memory():
    child = started("time.sleep(60)")
    assert (
        str(child.failure("It hung", "Try again.")) == "It hung:\n  error: an old one\nTry again."
    )
    assert not child.running
