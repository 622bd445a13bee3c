"""Builds Shiftboss and installs each peer under target/bench/, on first use."""

import shutil
import sys
from functools import cache
from pathlib import Path

from harness.processes import Argument, ProcessContext

ROOT = Path(__file__).resolve().parents[3]
PEERS = ROOT / "tests/bench/peers"
TARGET = ROOT / "target"
INSTALL_DIRECTORY = TARGET / "bench"


def _run_setup_command(description: str, *command: Argument) -> None:
    print(f"preparing {description}", file=sys.stderr)
    ProcessContext(ROOT).run_process(*command, timeout=3600)


def _build_release(description: str, target: Path, *flags: Argument) -> Path:
    _run_setup_command(description, "cargo", "build", "--release", "--target-dir", target, *flags)
    return target / "release"


@cache
def build_shiftboss() -> Path:
    """Returns the directory that contains `shiftboss` and `shiftboss-bench`."""
    return _build_release("Shiftboss", TARGET, "--workspace")


@cache
def build_graphile_crate() -> Path:
    manifest = PEERS / "graphile-rust/Cargo.toml"
    flags = ("--locked", "--manifest-path", manifest)
    return _build_release("the Rust peer", INSTALL_DIRECTORY / "cargo", *flags) / "graphile-peer"


@cache
def install_node_peers() -> Path:
    directory = INSTALL_DIRECTORY / "node"
    shutil.copytree(PEERS / "node", directory, dirs_exist_ok=True)
    _run_setup_command("the Node peers", "npm", "ci", "--prefix", directory)
    return directory / "node_modules"


@cache
def install_python_packages() -> Path:
    """Returns the path of an interpreter that has the Python peers and matplotlib."""
    venv = INSTALL_DIRECTORY / "venv"
    interpreter = venv / "bin/python"
    if not interpreter.exists():
        _run_setup_command("a virtual environment", sys.executable, "-m", "venv", venv)
    requirements = ROOT / "tests/bench/requirements.txt"
    _run_setup_command(
        "the Python packages", interpreter, "-m", "pip", "install", "-r", requirements
    )
    return interpreter


@cache
def build_node_library() -> None:
    directory = ROOT / "worker/node"
    if not (directory / "node_modules").exists():
        _run_setup_command("the Node library's tools", "npm", "ci", "--prefix", directory)
    _run_setup_command("the Node library", "npm", "run", "--prefix", directory, "build")
