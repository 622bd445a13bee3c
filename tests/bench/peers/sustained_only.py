"""pg-boss and awa, which are compared only under sustained load."""

from peers.peer import Peer, Tuning, build_node_program, build_python_program

RETENTION_SECONDS = 30
"""How long Shiftboss and the peers that keep finished jobs keep them, so that pruning runs."""

PG_BOSS = Peer(
    "pg-boss 12.45.0",
    lambda: build_node_program("pg-boss.cjs"),
    "select id from pgboss.job where state < 'completed' limit 1",
)
# The arguments are the retention, the number of polling loops and the batch size.
PG_BOSS_TUNING = Tuning(1, (RETENTION_SECONDS, 2, 5000))

AWA = Peer(
    "awa-pg 0.6.9",
    lambda: build_python_program("awa_app.py"),
    "select id from awa.jobs where state <> 'completed' limit 1",
)
# The arguments are `max_workers` and `claim_batch_size`.
AWA_TUNING = Tuning(1, (1000, 512))
