"""Benchmarks and long-running checks. Run them from the repository root: `uv run python -m bench --help`."""
