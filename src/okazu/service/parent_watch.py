"""Ties the worker to the `bentoml serve` process above it, both ways.

Left alone, BentoML respawns a failing worker without end, and a worker outlives its SIGKILL.
"""

import asyncio
import atexit
import os
import signal
import threading

from circus.arbiter import Arbiter
from circus.client import make_json
from circus.sighandler import SysHandler

_SUPERVISOR = "_OKAZU_SUPERVISOR"


def accept_failure_reports() -> None:
    """Call this in the supervisor. When a worker reports a failure, it stops with status 1."""
    if threading.current_thread() is not threading.main_thread():
        return

    def stop(*_: object) -> None:
        atexit.register(os._exit, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGUSR2, stop)
    # circus, which runs BentoML's workers, would reload on a hangup, even under nohup.
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    SysHandler.handle_hup = (lambda _: None) if is_ignored else SysHandler.handle_term
    SysHandler.quit = _quit_when_free
    os.environ[_SUPERVISOR] = str(os.getpid())


def _quit_when_free(handler: SysHandler) -> None:
    """circus drops a stop that comes while it is busy, as when it spawns the worker."""
    controller = handler.controller

    def ask() -> None:
        if controller.arbiter._stopping:
            return
        if controller.arbiter._exclusive_running_command:
            controller.loop.call_later(0.05, ask)
        else:
            _stop_listening(controller.arbiter)
            controller.dispatch((None, make_json("quit")))

    controller.loop.add_callback_from_signal(ask)


def _stop_listening(arbiter: Arbiter) -> None:
    """circus would hold the port through the drain, and new connections would wait there unread.

    Once the worker has closed its own copy they are refused, and a balancer tries another replica.
    """
    for listener in arbiter.sockets.values():
        if not listener.is_unix:
            listener.close()


def report_failure() -> None:
    if os.environ.get(_SUPERVISOR) == str(os.getppid()):
        os.kill(os.getppid(), signal.SIGUSR2)


def leave_hangups_to_the_supervisor() -> None:
    if os.environ.get(_SUPERVISOR) == str(os.getppid()):
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, lambda: None)


async def orphaned() -> None:
    """Returns when the supervisor has gone, and never in a process that had none."""
    supervisor = os.environ.get(_SUPERVISOR)
    while supervisor in (None, str(os.getppid()), str(os.getpid())):
        await asyncio.sleep(0.25)
