"""A worker whose jobs leak process state. Its argument is `sync`, `mixed` or `serve`."""

import asyncio
import contextvars
import decimal
import gc
import io
import locale
import multiprocessing
import os
import resource
import signal
import socket
import sys
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import shiftboss

worker = shiftboss.Worker()
tenant = contextvars.ContextVar("tenant", default=None)
decimal.getcontext().prec = 30


@worker.handler
def read_state(job):
    print("printed")
    return {
        "pid": os.getpid(),
        "limits": [sys.getrecursionlimit(), sys.get_int_max_str_digits()],
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "signals": [repr(signal.getsignal(number)) for number in (2, 14, 15, 17)],
        "timers": [signal.getitimer(timer) for timer in range(3)],
        "directory": os.getcwd(),
        "umask": Path("/proc/self/status").read_text().splitlines()[1],
        "environment": [os.environ.get("LEAKED"), time.strftime("%z")],
        "context": [tenant.get(), decimal.getcontext().prec],
        "other": [gc.isenabled(), socket.getdefaulttimeout(), repr(warnings.filters)],
        "locale": locale.setlocale(locale.LC_ALL),
        "streams": [
            [
                stream.errors == "ignore",
                stream.encoding == "ascii",
                stream.line_buffering,
            ]
            for stream in (sys.stdout, sys.stderr)
        ],
    }


@worker.handler
def change_state(job):
    sys.setrecursionlimit(100)
    sys.set_int_max_str_digits(700)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard_limit))
    for number in (2, 14, 15, 17):
        signal.signal(number, signal.SIG_IGN)
    for timer in range(3):
        signal.setitimer(timer, 600)
    os.chdir("/")
    os.umask(0o777)
    os.environ.update(LEAKED="yes", TZ="JST-9")
    time.tzset()
    tenant.set("a")
    decimal.getcontext().prec = 2
    gc.disable()
    socket.setdefaulttimeout(0.001)
    warnings.simplefilter("error")
    locale.setlocale(locale.LC_ALL, "C.UTF-8")
    sys.stdout = io.StringIO()


@worker.handler
def invalidate_stdout(job):
    match job.payload:
        case "close":
            sys.stdout.close()
        case "wrap":
            sys.stdout = io.TextIOWrapper(sys.stdout.buffer)
        case "reopen":
            sys.stdout = open(1, "w")  # noqa: SIM115


@worker.handler
def reconfigure_streams(job):
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="ascii", errors="ignore", line_buffering=False)


def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)


@worker.handler
def leak_timer(job):
    function = {
        "exit": partial(os._exit, 1),
        "interrupt": lambda: os.kill(os.getpid(), signal.SIGINT),
        "flush": Path("gate").touch,
    }[job.payload]
    timer = threading.Timer(0, function)
    # The timer expires once the next job has started, regardless of load.
    timer.finished.wait = lambda _: wait_for_file("started")
    timer.start()
    return os.getpid()


@worker.handler(max_attempts=1)
def wait_after_timer(job):
    Path("started").touch()
    wait_for_file("gate")
    return os.getpid()


@worker.handler(max_attempts=1)
def exit_from_timer(job):
    threading.Timer(0, os._exit, [1]).start()
    time.sleep(600)


@worker.handler
def raise_base_exception(job):
    raise {"exit": SystemExit(3), "interrupt": KeyboardInterrupt()}[job.payload]


@worker.handler
def close_event_loop(job):
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.close()


@worker.handler
def use_event_loop(job):
    try:
        return asyncio.get_event_loop().is_closed()
    except RuntimeError:  # Python 3.14 creates no default loop.
        return False


def describe_child():
    targets = {os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in (3, 4)}
    has_default_handler = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return [has_default_handler, *targets]


@worker.handler
def fork_pool(job):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        description = pool.apply(describe_child)
        # One C call that never returns to the interpreter, and so runs no Python signal handler.
        pool.apply_async(sum, [range(10**15)])
        time.sleep(0.2)
    return description


@worker.handler
def spawn_pool(job):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(abs, [-7])


@worker.handler
def return_in_forked_child(job):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@worker.handler
def wait_for_cancel(job):
    try:
        Path("started").touch()
        time.sleep(600)
    finally:
        Path("finally-ran").touch()


async def exit_process():
    sys.exit(4)


async def exit_async(job):
    await exit_process()


async def leak_task(job):
    async def exit_after_gate():
        while not os.path.exists("gate"):
            await asyncio.sleep(0.01)
        await exit_process()

    asyncio.create_task(exit_after_gate())
    sys.setrecursionlimit(200)


async def wait_after_task(job):
    Path("gate").touch()
    while any("leak_task" in task.get_name() for task in asyncio.all_tasks()):
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.1)
    gc.collect()
    return sys.getrecursionlimit()


callback_trigger = asyncio.Event()


async def leak_callback(job):
    loop = asyncio.get_running_loop()
    callback = {"exit": partial(sys.exit, 1), "stop": loop.stop}[job.payload]
    task = asyncio.create_task(callback_trigger.wait())
    task.add_done_callback(lambda _: loop.call_later(0, callback))
    return os.getpid()


async def wait_after_callback(job):
    callback_trigger.set()
    for _ in range(10):
        await asyncio.sleep(0)
    return os.getpid()


if sys.argv[1] != "sync":
    for function in (
        exit_async,
        leak_task,
        wait_after_task,
        leak_callback,
        wait_after_callback,
    ):
        worker.handler(function)
# There is deliberately no `__main__` guard, as in the documentation.
asyncio.run(worker.serve()) if sys.argv[1] == "serve" else worker.run()
