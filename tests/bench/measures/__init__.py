"""The measures. Each takes a `Bench` and yields report rows."""
