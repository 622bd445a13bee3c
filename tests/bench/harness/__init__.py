"""Benchmark infrastructure: processes, database servers, sampling and the report."""
