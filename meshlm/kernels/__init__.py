"""Products, attention, cross-entropy and norms on plain arrays, below the named tensors.

Each operation has a module with its reference in plain JAX. `cpu`, `gpu` and `tpu` hold faster
implementations, and `choice` picks one for a device. All are a `Kernel`.
"""
