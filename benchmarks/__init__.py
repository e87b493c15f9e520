"""Timings. Run each module as `python -m benchmarks.<name>`."""
