"""The options and database servers of one benchmark invocation, and trial repetition."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import TypeVar

from harness import servers
from harness.report import Floor, Row, build_ratio_row

T = TypeVar("T")
Trial = Callable[[], float]


@dataclass
class Bench:
    run_count: int
    with_peers: bool
    duration_seconds: int
    """The duration of a long trial."""
    cleanup: ExitStack

    @cached_property
    def postgres(self) -> servers.Postgres:
        return self.cleanup.enter_context(servers.start_postgres())

    @cached_property
    def mariadb(self) -> servers.MariaDB:
        return self.cleanup.enter_context(servers.start_mariadb())

    def flush_dirty_pages(self) -> None:
        """Flushes the setup's writes to disk, so that they do not affect the next timing."""
        if "postgres" in vars(self):
            self.postgres.run_checkpoint()
        os.sync()

    def interleave_trials(
        self, trials: Mapping[str, Callable[[], T]], run_count: int | None = None
    ) -> dict[str, list[T]]:
        """Runs `trials` round-robin, so that drift in host speed affects them equally."""
        results: dict[str, list[T]] = {name: [] for name in trials}
        for _ in range(run_count or self.run_count):
            for name, trial in trials.items():
                results[name].append(trial())
                print(f"  {name}: {results[name][-1]}", file=sys.stderr)
        return results

    def repeat_trial(self, name: str, trial: Callable[[], T]) -> list[T]:
        return self.interleave_trials({name: trial})[name]

    def compare_with_peer(
        self, trials: Mapping[str, Trial], unit: str, floor: Floor, peer: str, peer_trial: Trial
    ) -> Iterator[Row]:
        """Yields a row for each of `trials`, with the ratio of its median to the peer's."""
        results = self.interleave_trials(
            {**trials, peer: peer_trial} if self.with_peers else trials
        )
        medians = {name: median(values) for name, values in results.items()}
        for name in trials:
            yield build_ratio_row(name, medians[name], unit, floor, peer, medians.get(peer))

    def compare_with_baseline(
        self, trials: Mapping[str, Trial], unit: str, floor: Floor, name: str, baseline: Trial
    ) -> Iterator[Row]:
        """Like `compare_with_peer`, but `baseline` also runs under `--no-peers`."""
        results = self.interleave_trials({**trials, name: baseline})
        for trial_name in trials:
            value = median(results[trial_name])
            yield build_ratio_row(trial_name, value, unit, floor, name, median(results[name]))
