"""Prevents a `threading.Timer` from terminating the process after its job has finished."""

import _thread
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from shiftboss._channel import Channel
from shiftboss._handler import unwrap_partial
from shiftboss._running_jobs import RunningJobs

TERMINATING_FUNCTIONS = (
    os._exit,
    os.abort,
    os.kill,
    os.killpg,
    signal.pthread_kill,
    signal.raise_signal,
    _thread.interrupt_main,
)
# These modules signal only child processes.
EXEMPT_MODULES = ("subprocess", "multiprocessing.popen_fork")


def install_timer_guard(channel: Channel, running_jobs: RunningJobs) -> None:
    """Defers a timer's call to one of `TERMINATING_FUNCTIONS` if its job has finished.

    Timers are not cancelled, since libraries use them to flush buffers and renew tokens.
    """
    original_start = threading.Timer.start

    def start_timer(timer: threading.Timer) -> None:
        owner, function = running_jobs.get_current_job(), timer.function

        def defer_termination(callee: object) -> None:
            if callee in TERMINATING_FUNCTIONS and not (
                channel.is_forked or running_jobs.is_running(owner)
            ):
                message = f"a timer that outlived its job called {callee!r}; the worker retires"
                channel.send_message({"type": "log", "message": message})
                channel.send_message({"type": "retire"})
                threading.main_thread().join()

        timer.function = partial(_call_with_hook, defer_termination, function)
        original_start(timer)

    threading.Timer.start = start_timer  # type: ignore[method-assign,assignment]


def _call_with_hook(
    hook: Callable[[object], None], function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `function`, and passes each C function to `hook` before this thread calls it."""

    def handle_event(frame: FrameType, event: str, callee: object) -> None:
        if event == "c_call" and frame.f_globals.get("__name__") not in EXEMPT_MODULES:
            hook(callee)

    if isinstance(function, partial):
        # `partial` is implemented in C, so its call emits no profiling event.
        hook(unwrap_partial(function))
    previous = sys.getprofile()
    sys.setprofile(handle_event)
    try:
        return function(*args, **kwargs)
    finally:
        sys.setprofile(previous)
