"""Workflow throughput for many short runs, and for one run with a large fan-out."""

import json
from collections.abc import Iterator
from functools import partial

from harness.bench import Bench
from harness.libraries import Library
from harness.processes import check_count
from harness.report import Floor, Row
from harness.shiftboss import Database, Shiftboss, create_store
from peers import dbos_postgres

RUN_COUNT = 2000
POOL = Library.PYTHON.build_pool()


def _write_workflow(shiftboss: Shiftboss, steps: list[dict[str, str]]) -> None:
    (shiftboss.context.path / "workflows").mkdir()
    (shiftboss.context.path / "workflows/w.json").write_text(json.dumps({"steps": steps}))


def _measure_step_rate(bench: Bench) -> float:
    """Returns the steps per second, including supervisor startup and run creation."""
    with (
        create_store(bench, Database.POSTGRES) as shiftboss,
        bench.postgres.open_connection() as connection,
    ):
        _write_workflow(shiftboss, [{"run": "count_up"}] * 5)
        rows = f"select 'w', '{{\"n\":0}}' from generate_series(1, {RUN_COUNT})"
        connection.run_query(f"insert into shiftboss_inbox (workflow, payload) {rows}")
        seconds = shiftboss.time_command("flush", *POOL.build_flags())
        completed_runs = shiftboss.run_command(
            "workflow", "list", "--status=completed", "--all", "--json"
        )
        check_count("completed runs", len(json.loads(completed_runs)), RUN_COUNT)
        final_state = json.loads(shiftboss.run_command("workflow", "state-at", RUN_COUNT, 4))
        check_count("completed steps", final_state["n"], 5)
    return 5 * RUN_COUNT / seconds


def _measure_item_rate(bench: Bench, database: Database, item_count: int) -> float:
    """Returns the items per second, from the run's start to its completion."""
    with create_store(bench, database) as shiftboss:
        _write_workflow(shiftboss, [{"for_each": "list", "run": "double", "into": "out"}])
        (shiftboss.context.path / "state").write_text(json.dumps({"list": [*range(item_count)]}))
        seconds = shiftboss.time_command("workflow", "start", "w", "--payload=@state")
        seconds += shiftboss.time_command("flush", *POOL.build_flags())
        results = json.loads(shiftboss.run_command("workflow", "state-at", 1, 0))["out"]
        check_count(
            "correct results",
            sum(result == 2 * index for index, result in enumerate(results)),
            item_count,
        )
    return item_count / seconds


def measure_five_steps(bench: Bench) -> Iterator[Row]:
    trials = {"2,000 five-step runs, PostgreSQL, Python": partial(_measure_step_rate, bench)}
    peer_trial = partial(dbos_postgres.measure_step_rate, bench, RUN_COUNT)
    return bench.compare_with_peer(
        trials, "steps/s", Floor("at least", 5), dbos_postgres.NAME, peer_trial
    )


def measure_fan_out(bench: Bench) -> Iterator[Row]:
    for database in Database:
        large_trial, small_trial = (
            partial(_measure_item_rate, bench, database, count) for count in (100_000, 10_000)
        )
        trials = {f"`for_each` over 100,000 items, {database}": large_trial}
        yield from bench.compare_with_baseline(
            trials, "items/s", Floor("at least", 0.8), "at 10,000", small_trial
        )
