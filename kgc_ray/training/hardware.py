"""Choice of device and precision, and estimates of this machine's memory and throughput."""

import copy
import json
import platform
import time
from contextlib import suppress

import numpy as np
import torch

from kgc_ray.memory import get_memory_limit
from kgc_ray.storage import get_cache_directory, replace_atomically
from kgc_ray.training.settings import Precision

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# A training step's FLOP/s as a fraction of a plain matmul's, by (device type, is half precision).
_FRACTION_OF_PEAK = {
    ("cpu", False): 0.7,
    ("cpu", True): 0.45,  # half precision accelerates little except the matmuls
    ("cuda", False): 0.3,
    ("cuda", True): 0.3,
}
_MIN_SPEEDUP_TO_REPLACE = 1.25  # ratio above which a new throughput measurement replaces the cached one
_MATMUL_SIZES = {"cpu": 640, "cuda": 8192}  # side of the square matrices that measure throughput
_MATMUL_REPEATS = 30  # timings of which the fastest is used
_GPU_ACTIVATION_FRACTION = 0.4  # bounds one worker's activations, as a fraction of its GPU's memory
_CPU_ACTIVATION_FRACTION = 0.2  # bounds all workers' activations, as a fraction of the host's memory
_MAX_CPU_ACTIVATION_BYTES = 4 * 2**30  # bounds one CPU worker's activations


def get_default_device() -> torch.device:
    """Return the current CUDA device, or the CPU if there is none."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return `array` as a tensor on `device`. A copy to a GPU uses pinned memory, so it does not block the host."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def copy_to_cpu[M: torch.nn.Module](model: M) -> M:
    """Return `model`, or a copy on the CPU if it is on a GPU. A pickled CUDA tensor loads only onto that same GPU."""
    return model if next(model.parameters()).is_cpu else copy.deepcopy(model).cpu()


def resolve_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the dtype for `precision`. `auto` is bf16 where it is native, else fp16 on a GPU and fp32 on a CPU."""
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Emulated bf16 is several times slower than fp32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return an autocast context for `dtype` on `device`, which is disabled for float32."""
    is_mixed_precision = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed_precision else None, enabled=is_mixed_precision)


def get_activation_budget(device: torch.device, world_size: int) -> int:
    """Return the bytes that one of `world_size` workers may use for activations on `device`."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory * _GPU_ACTIVATION_FRACTION)
    return int(min(get_memory_limit() * _CPU_ACTIVATION_FRACTION / world_size, _MAX_CPU_ACTIVATION_BYTES))


def estimate_training_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s that training in `dtype` achieves on `device`.

    The measurement is cached on disk, so that a time budget always gives the same step count. A much higher one
    replaces it, because the cached one may have been taken while the machine was under load.
    """
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    key = f"{platform.node()}, {processor}, {dtype}, torch {torch.__version__}"
    cache_path = get_cache_directory() / "speeds.json"
    cached_flops: dict[str, float] = {}
    with suppress(OSError):
        cached_flops = json.loads(cache_path.read_text())
    measured_flops = measure_matmul_flops(device, dtype)
    if measured_flops > _MIN_SPEEDUP_TO_REPLACE * cached_flops.get(key, 0):
        cached_flops[key] = measured_flops
        with suppress(OSError), replace_atomically(cache_path) as temporary_path:  # the cache may be read-only
            temporary_path.write_text(json.dumps(cached_flops, indent=2))
    return cached_flops[key] * _FRACTION_OF_PEAK[device.type, dtype != torch.float32]


def estimate_device_flops(precision: Precision, *, cpu: bool = False) -> float:
    """Return `estimate_training_flops` at `precision` for the default device, or for the CPU if `cpu`."""
    device = torch.device("cpu") if cpu else get_default_device()
    return estimate_training_flops(device, resolve_dtype(precision, device))


def measure_matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the peak FLOP/s of a square matmul in `dtype` on `device`."""
    size = _MATMUL_SIZES[device.type]
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    durations = []
    for _ in range(_MATMUL_REPEATS):
        start_time = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # `item` synchronizes with the device
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)
