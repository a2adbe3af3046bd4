"""Run from the repository's root, on Linux: python -m benchmarks.speed, and so on for each public module."""
