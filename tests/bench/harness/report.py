"""Compares measured values with their floors, and formats them as a Markdown table."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Literal

HEADINGS = ("Measure", "Shiftboss", "Peer", "Ratio", "Floor", "Result")


def _format_value(value: float, unit: str = "") -> str:
    digits = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{digits} {unit}".strip()


@dataclass(frozen=True)
class Floor:
    direction: Literal["at least", "at most"]
    bound: float

    def is_met_by(self, value: float) -> bool:
        return value >= self.bound if self.direction == "at least" else value <= self.bound

    def format_result(self, value: float) -> str:
        return "met" if self.is_met_by(value) else "MISSED"


@dataclass(frozen=True)
class Row:
    measure: str
    ours: str = "-"
    peer: str = "-"
    ratio: str = "-"
    floor: str = "-"
    result: str = "MISSED"

    @property
    def is_missed(self) -> bool:
        return self.result == "MISSED"


def build_absolute_row(measure: str, value: float, unit: str, floor: Floor) -> Row:
    return Row(
        measure,
        ours=_format_value(value, unit),
        floor=f"{floor.direction} {_format_value(floor.bound, unit)}",
        result=floor.format_result(value),
    )


def build_info_row(measure: str, value: float, unit: str) -> Row:
    """Returns a row for a `value` that has no floor."""
    return Row(measure, _format_value(value, unit), result="-")


def build_ratio_row(
    measure: str, value: float, unit: str, floor: Floor, peer: str, peer_value: float | None
) -> Row:
    """Applies `floor` to `value / peer_value`. `peer_value` is `None` if the peer did not run."""
    formatted, floor_cell = (_format_value(value, unit), f"{floor.direction} {floor.bound:g}x")
    if peer_value is None:
        return Row(measure, formatted, floor=floor_cell, result="not compared")
    ratio = value / peer_value
    peer_cell = f"{_format_value(peer_value, unit)} ({peer})"
    return Row(
        measure, formatted, peer_cell, f"{ratio:.2f}x", floor_cell, floor.format_result(ratio)
    )


def format_row(row: Row) -> str:
    return f"| {' | '.join(astuple(row))} |"


def format_table(rows: Iterable[Row]) -> str:
    separator = "|---" * len(HEADINGS) + "|"
    return "\n".join([format_row(Row(*HEADINGS)), separator, *map(format_row, rows)])
