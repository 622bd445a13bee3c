"""Stop signals, which unwind the main thread so that a job's `finally` blocks run."""

import os
import signal
import threading
from typing import Any, NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Termination(SystemExit):
    """Raised by a stop signal. Any other `SystemExit` is a failure of the job that raised it."""


def _raise_termination(number: int, _frame: object) -> NoReturn:
    raise Termination(128 + number)


def install_stop_handlers() -> None:
    """Handles `STOP_SIGNALS` in this process. Forked children get the default handlers."""
    if threading.current_thread() is not threading.main_thread():
        return
    # An application's own SIGTERM handler could keep a child alive too, so it is not inherited.
    defaults: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL}
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        defaults[signal.SIGINT] = signal.default_int_handler
    for number in defaults:
        signal.signal(number, _raise_termination)
    forking_thread = threading.local()

    # Python discards a signal that a child receives before its at-fork hooks have run.
    def block_signals() -> None:
        forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def restore_mask() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking_thread.mask)

    def restore_handlers() -> None:
        for number, handler in defaults.items():
            if signal.getsignal(number) is _raise_termination:
                signal.signal(number, handler)
        restore_mask()

    os.register_at_fork(
        before=block_signals, after_in_parent=restore_mask, after_in_child=restore_handlers
    )
