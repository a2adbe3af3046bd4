"""A simulated CUDA machine with four GPUs: real values from the CPU, under CUDA's rules.

`pytest -p tests.simulated_cuda.plugin tests/gpu` runs on it. It says nothing of speed.
"""
