"""CUDA's device rules on a CPU.

Storages are tagged `cuda:N`, so code takes its CUDA branches and raises where CUDA would: on mixed devices and on a
conversion to NumPy. Pickling a CUDA tensor raises too, because a process without that device could not load it.
Backward passes, NCCL, memory use and speed are not emulated.
"""

import tempfile
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.nn.attention.varlen
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
DEVICE_COUNT = 2
MEMORY_BYTES = 16 * 2**30  # per emulated device
FLOPS = 1e14  # matmul throughput per emulated device

_DEVICE_PROPERTIES = {
    "device": lambda device: device,
    "is_cuda": lambda device: True,
    "is_cpu": lambda device: False,
    "get_device": lambda device: device.index,
}
_TRANSFERS = {"to", "cpu", "cuda", "type_as"}
_ACCEPTS_MIXED_DEVICES = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "data"}
# CUDA's autocast runs these in float32, and the CPU's does not.
_AUTOCASTS_TO_FLOAT32 = {"softmax", "log_softmax", "layer_norm", "sum", "cumsum", "exp", "log", "pow", "rsqrt", "norm"}


class EmulatedCuda(TorchFunctionMode):
    """Runs every operation on the CPU, after checking its operands' emulated devices."""

    def __init__(self, current_index):
        super().__init__()
        self.current_index = current_index
        self.operation_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.__name__
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", name)
        if name == "pin_memory":
            if _get_device(args[0]) != CPU:
                raise RuntimeError("Only dense CPU tensors can be pinned.")
            return args[0].clone()
        if name in _TRANSFERS:
            return self._transfer_tensor(name, *args, **kwargs)
        if kwargs.get("device") is not None and name != "_parse_to":
            return self._create_tensor(function, args, kwargs)
        operands = _list_tensors((args, kwargs))
        devices = [_get_device(operand) for operand in operands]
        device = next((device for device in devices if device != CPU), CPU)
        if device == CPU:
            return function(*args, **kwargs)
        if name in _DEVICE_PROPERTIES:
            return _DEVICE_PROPERTIES[name](device)
        if name in ("numpy", "__array__"):
            raise TypeError(f"Can't convert {device} device type tensor to numpy. Use Tensor.cpu() first.")
        _check_generator(kwargs, device)
        _check_same_device(name, args, operands, devices)
        self.operation_count += 1
        result = _call_with_cuda_autocast(function, name, args, kwargs)
        if name not in _ACCEPTS_MIXED_DEVICES or devices[0] != CPU:
            _tag_device(result, device)
        return result

    def _resolve_device(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return torch.device("cuda", self.current_index) if device == torch.device("cuda") else device

    def _transfer_tensor(self, name, tensor, *args, copy=False, **kwargs):
        source = _get_device(tensor)
        if name in ("cpu", "cuda"):
            target = next((device for device in (*args, kwargs.get("device")) if device is not None), name)
            dtype = None
        elif args and isinstance(args[0], torch.Tensor):
            target, dtype = _get_device(args[0]), args[0].dtype
        else:
            target, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        target = source if target is None else self._resolve_device(target)
        real_device = target if target.type == "meta" else None
        return _tag_device(tensor.to(real_device, dtype, copy=copy or target != source), target)

    def _create_tensor(self, function, args, kwargs):
        device = self._resolve_device(kwargs["device"])
        _check_generator(kwargs, device)
        result = function(*args, **kwargs | {"device": CPU if device.type == "cuda" else device})
        if isinstance(result, torch.Tensor) and device.type != "meta" and _get_device(result) != device:
            return _tag_device(
                result.detach().clone().requires_grad_() if _is_trainable_leaf(result) else result.clone(), device
            )
        return result


def _is_trainable_leaf(tensor):
    return tensor.is_leaf and tensor.requires_grad


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _get_storage(tensor):
    """Views share the storage's Python object, and so its tag."""
    if tensor.is_sparse:
        return tensor._values().untyped_storage()
    return tensor.untyped_storage() if tensor.layout == torch.strided else None


def _get_device(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(_get_storage(tensor), "emulated_device", CPU)


def _tag_device(result, device):
    if device.type == "cuda":
        for tensor in _list_tensors(result):
            _get_storage(tensor).emulated_device = device
    return result


def _check_generator(kwargs, device):
    if (generator := kwargs.get("generator")) and generator.device.type != device.type:
        raise RuntimeError(f"Expected a {device.type!r} device type for generator but found {generator.device.type!r}.")


def _check_same_device(name, args, operands, devices):
    """CUDA accepts CPU scalars as operands and CPU tensors as indices. Assignment to a slice is a copy."""
    if name in _ACCEPTS_MIXED_DEVICES:
        return
    if name in ("__getitem__", "__setitem__"):
        indices = [index for index in _list_tensors(args[1]) if index.ndim]
        if not indices:
            return
        operands = [args[0], *(index for index in indices if _get_device(index) != CPU), *_list_tensors(args[2:])]
        devices = list(map(_get_device, operands))
    distinct = {str(device) for operand, device in zip(operands, devices, strict=True) if operand.ndim or device != CPU}
    if name.endswith("_") and not name.endswith("__"):  # an in-place operation's output, even a scalar
        distinct.add(str(devices[0]))
    if len(distinct) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {sorted(distinct)}.")


def _call_with_cuda_autocast(function, name, args, kwargs):
    is_enabled = torch.is_autocast_enabled("cuda")
    was_cpu_enabled = torch.is_autocast_enabled("cpu")
    previous_dtype = torch.get_autocast_dtype("cpu")
    if is_enabled and name in _AUTOCASTS_TO_FLOAT32 and args:
        is_half = getattr(args[0], "dtype", None) in (torch.bfloat16, torch.float16)
        args = (args[0].float(), *args[1:]) if is_half else args
    torch.set_autocast_enabled("cpu", is_enabled)
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        return function(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", was_cpu_enabled)
        torch.set_autocast_dtype("cpu", previous_dtype)


def _compute_varlen_attention(query, key, value, query_offsets, key_offsets, max_query_length, max_key_length):
    """The contract of FlashAttention's variable-length kernel, which has no CPU version."""
    assert query.dtype == key.dtype == value.dtype != torch.float32
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert query.device == query_offsets.device == key_offsets.device != CPU
    assert query_offsets.diff().max() <= max_query_length
    assert key_offsets.diff().max() <= max_key_length
    query_ids, key_ids = (torch.repeat_interleave(offsets.diff()) for offsets in (query_offsets, key_offsets))
    inputs = (tensor.transpose(0, 1) for tensor in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*inputs, query_ids[:, None] == key_ids).transpose(0, 1)


def _patch_device_queries(patch, mode):
    properties = SimpleNamespace(name="Emulated GPU", total_memory=MEMORY_BYTES, major=9, minor=0)
    results = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": DEVICE_COUNT,
        "current_device": mode.current_index,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "get_device_capability": (properties.major, properties.minor),
        "mem_get_info": (MEMORY_BYTES, MEMORY_BYTES),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),  # emulated devices draw from the CPU's generator
        **dict.fromkeys(("set_rng_state", "manual_seed", "manual_seed_all", "empty_cache", "synchronize")),
    }
    for name, result in results.items():
        patch.setattr(torch.cuda, name, lambda *args, result=result, **kwargs: result)
    patch.setattr(torch.accelerator, "current_stream", lambda *args: SimpleNamespace(is_capturing=lambda: False))
    patch.setattr(torch.nn.attention.varlen, "varlen_attn", _compute_varlen_attention)
    # The benchmark's matrices are sized for a GPU.
    patch.setattr("kgc_ray.training.hardware.measure_matmul_flops", lambda device, dtype: FLOPS)


def _patch_mode_bypasses(patch, mode):
    """New threads, recomputation in a backward pass and pickling do not go through the calling thread's mode."""
    start_thread = threading.Thread.start
    reduce_tensor = torch.Tensor.__reduce_ex__
    initialize_frame = torch.utils.checkpoint._CheckpointFrame.__init__

    def wrap_in_mode(function):
        def call_in_mode(*args, **kwargs):
            with mode:
                return function(*args, **kwargs)

        return call_in_mode

    def start_thread_in_mode(thread):
        thread.run = wrap_in_mode(thread.run)
        start_thread(thread)

    def initialize_frame_in_mode(frame, recompute, *args, **kwargs):
        initialize_frame(frame, wrap_in_mode(recompute), *args, **kwargs)

    def reduce_cpu_tensor(tensor, protocol):
        if (device := _get_device(tensor)) != CPU:
            raise RuntimeError(f"Pickled a tensor on {device}, which a process without that device cannot load.")
        return reduce_tensor(tensor, protocol)

    patch.setattr(threading.Thread, "start", start_thread_in_mode)
    patch.setattr(torch.utils.checkpoint._CheckpointFrame, "__init__", initialize_frame_in_mode)
    patch.setattr(torch.Tensor, "__reduce_ex__", reduce_cpu_tensor)


@contextmanager
def emulate_cuda(current_index=1):
    """Yield the active mode. `current_index` is not 0 by default, so that a hard-coded `cuda:0` raises."""
    mode = EmulatedCuda(current_index)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as cache_directory:
        patch.setenv("KGC_CACHE", cache_directory)  # keeps the mocked throughput out of other tests' cache
        _patch_device_queries(patch, mode)
        _patch_mode_bypasses(patch, mode)
        with mode:
            yield mode
