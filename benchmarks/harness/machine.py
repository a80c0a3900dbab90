"""Describes the machine and the software that the figures are from."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

_VECTORS = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_tile", "asimd", "sve")
_PACKAGES = ("meshlm", "jax", "torch", "transformers", "ctranslate2")


def cores() -> int:
    """Those that this process may use. XLA starts a thread for each, and the peers are told to."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor(cpuinfo: str) -> str:
    """A virtual machine's processor may have a vague name, so its model number and vector units follow."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo, re.MULTILINE))
    features = fields.get("flags", fields.get("Features", "")).split()
    details = [f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU part") if key in fields]
    details += [each for each in _VECTORS if each in features]
    name = fields.get("model name") or platform.processor() or platform.machine()
    return f"{name} ({', '.join(details)})" if details else name


def describe() -> dict[str, Any]:
    versions, cpuinfo = {}, Path("/proc/cpuinfo")
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    name = processor(cpuinfo.read_text() if cpuinfo.exists() else "")
    return {"processor": name, "cores": cores(), "versions": versions}
