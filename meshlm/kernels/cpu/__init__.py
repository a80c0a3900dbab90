"""Kernels for CPUs: the C++ in `native`, and the calls that hand it arrays."""
