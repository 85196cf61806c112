"""The processor's description and its measured float32 throughput."""

import os
import platform
import re
import time
from functools import cache
from pathlib import Path

import numpy as np

MATRIX_SIZES = (384, 768, 1536)
SECONDS_PER_MATRIX_SIZE = 0.5


@cache
def measure_peak_multiply_add_rate() -> float:
    """Return the maximum multiply-adds per CPU second of BLAS's float32 matrix product."""
    peak_rate = 0.0
    for matrix_size in MATRIX_SIZES:
        lhs, rhs, product = np.ones((3, matrix_size, matrix_size), np.float32)
        deadline = time.process_time() + SECONDS_PER_MATRIX_SIZE
        while (start_seconds := time.process_time()) < deadline:
            np.matmul(lhs, rhs, out=product)
            peak_rate = max(peak_rate, matrix_size**3 / (time.process_time() - start_seconds))
    return peak_rate


def describe_machine() -> dict[str, object]:
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text(encoding="utf-8") if cpuinfo_path.exists() else ""
    name_match = re.search(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)
    simd_extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    simd_names = [*simd_extensions.get("baseline", ()), *simd_extensions.get("found", ())]
    return {
        "processor": name_match[1] if name_match else platform.processor() or platform.machine(),
        "cores": os.process_cpu_count(),
        "AVX-512": any(name == "X86_V4" or name.startswith("AVX512") for name in simd_names),
        "float32 peak of one core, GFLOP/s": round(2 * measure_peak_multiply_add_rate() / 1e9, 1),
        "system": platform.system(),
        "Python": platform.python_version(),
    }
