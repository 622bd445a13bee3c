"""Reads process and host statistics from Linux."""

import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

PROC = Path("/proc")
PROCESS_EXITED_ERRORS = (FileNotFoundError, ProcessLookupError)


def _read_mib(file: Path, key: str) -> float:
    return int(file.read_text().split(f"\n{key}:")[1].split()[0]) / 1024


# Cached to keep sampling cheap. `_inode` distinguishes a reused `pid`.
@cache
def _read_parent_pid(pid: str, _inode: int) -> int | None:
    with suppress(*PROCESS_EXITED_ERRORS):
        return int((PROC / pid / "stat").read_text().rpartition(")")[2].split()[1])
    return None


def list_children(pid: int) -> list[int]:
    return [
        int(entry.name)
        for entry in os.scandir(PROC)
        if entry.name.isdigit() and _read_parent_pid(entry.name, entry.inode()) == pid
    ]


def list_process_tree(pid: int) -> list[int]:
    return [pid, *(member for child in list_children(pid) for member in list_process_tree(child))]


def read_command_line(pid: int) -> str:
    """Returns an empty string if process `pid` has exited."""
    with suppress(*PROCESS_EXITED_ERRORS):
        return (PROC / f"{pid}/cmdline").read_text()
    return ""


def read_pss_mib(pid: int) -> float:
    return _read_mib(PROC / f"{pid}/smaps_rollup", "Pss")


def read_peak_rss_mib(pid: int) -> float:
    return _read_mib(PROC / f"{pid}/status", "VmHWM")


def read_cpu_seconds(pid: int) -> float:
    # The clock id that clock_getcpuclockid(3) returns. The 10 ms resolution of /proc/PID/stat is
    # too coarse for an idle process.
    return time.clock_gettime(~pid << 3 | 2)


def read_host_cpu_seconds() -> float:
    fields = (PROC / "stat").read_text().split()[1:8]
    user, nice, system, _idle, _iowait, irq, softirq = map(int, fields)
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def read_available_mib() -> float:
    return _read_mib(PROC / "meminfo", "MemAvailable")


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0))
