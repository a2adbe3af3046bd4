"""Run from the repository's root, on Linux: python -m benchmarks.speed, .scale or .bookkeeping."""
