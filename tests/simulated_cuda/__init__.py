"""A simulated CUDA machine with four GPUs: real values from the CPU, under CUDA's rules.

`python -m tests.simulated_cuda pytest tests/gpu` runs on it. It says nothing of speed.
"""
