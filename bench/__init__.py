"""Benchmarks of single kernels, single layers and whole steps. Only the worker processes load PyTorch."""
