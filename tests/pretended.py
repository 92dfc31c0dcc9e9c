"""Pretended CUDA devices, so that the code's GPU path runs on any machine.

The values stay in host memory. A tag on each storage says which device it is on, and a `TorchFunctionMode` answers
`.device` from the tag, hands it on to results, and refuses what CUDA refuses. It also counts operations, waits and
memory. It says nothing of speed, nor of CUDA's rounding.

`python tests/pretended.py COMMAND key=value ...` runs a command on them, also under torchrun.
"""

import contextlib
import io
import pickle
import sys
import threading
import traceback
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")


def _names(text):
    return frozenset(text.split())


# The host waits until the device has finished: for a value, for the size of a result, or for an error code.
_WAITING = _names("""
    item tolist __bool__ __int__ __float__ __index__ __contains__ __format__ __repr__ equal allclose is_nonzero
    nonzero argwhere unique unique_consecutive bincount masked_select multinomial quantile nanquantile
    linalg_cholesky linalg_inv linalg_solve linalg_eigh linalg_eigvalsh linalg_svd linalg_svdvals linalg_pinv
    linalg_lstsq cholesky_inverse inverse
""")
# cuBLAS and cuDNN compute these. They take no integers, and round to TF32 where that is allowed.
_PRODUCTS = _names("""
    matmul __matmul__ __rmatmul__ mm bmm mv addmm addmm_ addmv baddbmm baddbmm_ einsum tensordot linear cdist
""")
_CUDNN = {"conv1d": "conv", "conv2d": "conv", "conv_transpose1d": "conv", "lstm": "rnn"}
# Element-wise operations take a number that is a tensor on the CPU. These do not.
_WITHOUT_HOST_NUMBERS = _names("cat stack concatenate index_select gather lerp") | _PRODUCTS
_SHAPE_ONLY = _names("view_as expand_as reshape_as _has_compatible_shallow_copy_type _parse_to __set__ backward")
_PLAIN = _names("dim size __len__ numel is_floating_point element_size is_contiguous stride is_inference __hash__")

_IN_PLACE = _names("__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __iand__ __ior__")
_LOOPING = _names("pad_sequence block_diag")  # one call, but a copy for each tensor
_ARRIVING = threading.Lock()


@dataclass
class Counts:
    """By the line of the package that caused them."""

    operations: Counter = field(default_factory=Counter)  # calls that compute on a device; views do not count
    waits: Counter = field(default_factory=Counter)
    rounded: Counter = field(
        default_factory=Counter
    )  # products that TF32 would have rounded, though they must be exact
    on_tensor_cores: Counter = field(default_factory=Counter)  # those that asked for it

    def __str__(self):
        return "\n".join(
            f"{name}: {found.total()}" + "".join(f"\n{count:8} {line}" for line, count in found.most_common(12))
            for name, found in vars(self).items()
        )


def assert_no_growth(few, many):
    assert 0 < many.operations.total() <= few.operations.total(), f"{few}\n\n{many}"
    assert many.waits.total() <= few.waits.total(), f"{few}\n\n{many}"
    assert not many.rounded, str(many)


class _Plans:
    """cuFFT's plans on one device."""

    size = 0

    def clear(self):
        self.size = 0


class _Allocation:
    """The tag. It lives as long as its storage does."""

    def __init__(self, gpus, device, size):
        if gpus.used + size > gpus.free_bytes:
            self.size, self.gpus = 0, gpus
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        self.gpus, self.device, self.size = gpus, device, size
        gpus.used += size
        gpus.peak = max(gpus.peak, gpus.used)

    def __del__(self):
        self.gpus.used -= self.size


def _device_of(tensor):
    allocation = getattr(tensor.untyped_storage(), "allocation", None)
    return allocation.device if allocation else tensor.device


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value:
            found += _tensors_in(value)
    return found


def _is_called_from(*functions):
    return any(frame.f_code.co_name in functions for frame, _ in traceback.walk_stack(None))


def _calling_line():
    frame = sys._getframe(3)
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("ivector_torch.") and module != "ivector_torch.core.memory":
            return f"{module.removeprefix('ivector_torch.')}:{frame.f_lineno}"
        frame = frame.f_back
    return "outside the package"


class PretendedGPUs(TorchFunctionMode):
    def __init__(self, count, total_bytes):
        super().__init__()
        self.count, self.total_bytes, self.current = count, total_bytes, 0
        self.free_bytes, self.used, self.peak = total_bytes, 0, 0  # lower `free_bytes`, as another program would
        self.capability = 9, 0
        self.fft_plans = [_Plans() for _ in range(count)]
        self.counts = None
        self._in_flight = []  # copies to the host that nobody has waited for, and their values

    @contextlib.contextmanager
    def counting(self):
        self.counts = Counts()
        try:
            yield self.counts
        finally:
            self.counts = None

    def wait(self, *_):
        if self.counts and threading.current_thread() is threading.main_thread():
            self._count(self.counts.waits)
        with torch._C.DisableTorchFunction(), torch.inference_mode(), _ARRIVING:
            while self._in_flight:
                target, values = self._in_flight.pop()
                target.copy_(values)

    def _count(self, counter, times=1):
        counter[_calling_line()] += times

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _PLAIN or name in _SHAPE_ONLY:
            return function(*args, **kwargs)
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, *args, **kwargs)
        if name == "grad":  # autograd works below this mode
            gradients = function(*args, **kwargs)
            for gradient, tensor in zip(gradients, _tensors_in([args[1]]), strict=True):
                self._place_like(gradient, tensor)
            return gradients
        if name in ("pin_memory", "is_pinned"):
            return self._pin(name, args[0])
        inputs = _tensors_in(args) + _tensors_in(kwargs.values())
        devices = [_device_of(tensor) for tensor in inputs]
        is_pinned = kwargs.pop("pin_memory", False)
        if kwargs.get("device") is not None or name.startswith("new_") or name.endswith("_like"):
            device = self._resolve(kwargs.get("device") or devices[0])
            if name in ("tensor", "as_tensor") and inputs and inputs[0] is args[0]:
                return self._move("to", args[0], device, kwargs.get("dtype") or args[0].dtype)
            if device.type == "cuda":
                kwargs["device"] = CPU
                if name in ("tensor", "as_tensor", "new_tensor"):
                    self.wait()
        else:
            device = self._common_device(name, args, kwargs, inputs, devices)
        if device.type != "cuda":
            result = function(*args, **kwargs)
            if is_pinned:
                result.untyped_storage().is_page_locked = True
            return result
        self._check(function, name, args, kwargs, inputs, is_pinned)
        result = function(*args, **kwargs)
        is_in_place = _is_in_place(name) or "out" in kwargs
        if (self._place(_tensors_in([result]), device, inputs) or is_in_place) and self.counts:
            self._count(self.counts.operations, len(args[0]) if name in _LOOPING else 1)
        return result

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cpu", "is_cuda"):
            device = _device_of(tensor)
            return device if name == "device" else device.type == name.removeprefix("is_")
        value = getter(tensor)
        if name == "grad":
            self._place_like(value, tensor)
        return value

    def _place_like(self, gradient, tensor):
        if gradient is not None and _device_of(tensor).type == "cuda":
            self._place([gradient], _device_of(tensor))

    def _resolve(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return device
        if (device.index or 0) >= self.count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", self.current if device.index is None else device.index)

    def _place(self, results, device, inputs=()):
        """Tag the new storages, and say whether there were any."""
        storages = [tensor.untyped_storage() for tensor in results]
        if new := [storage for storage in storages if not hasattr(storage, "allocation")]:
            old = {id(tensor.untyped_storage()) for tensor in inputs}
            for storage in new:
                if id(storage) not in old:
                    storage.allocation = _Allocation(self, device, storage.nbytes())
        return bool(new)

    def _move(self, name, tensor, *args, **kwargs):
        source, is_copy = _device_of(tensor), kwargs.pop("copy", False)
        if name in ("cpu", "cuda"):
            args = (name if not args or args[0] is None else args[0],)
        elif args and isinstance(args[0], Tensor):
            args = _device_of(args[0]), args[0].dtype, *args[1:]
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        device = self._resolve(device or source)
        options = {"copy": is_copy or device != source, "memory_format": layout or torch.preserve_format}
        result = tensor.to(CPU if device.type == "cuda" else device, dtype or tensor.dtype, **options)
        if result is tensor or "cuda" not in (source.type, device.type):
            return result
        if self.counts:
            self._count(self.counts.operations)
        if device.type == "cuda":
            self._place([result], device)
        if source.type != device.type and not non_blocking:
            self.wait()
        elif device == CPU:  # until somebody waits, the host sees rubbish
            with _ARRIVING:
                self._in_flight.append((result, result.clone()))
                result.detach().fill_(torch.nan if result.is_floating_point() else 1)
        return result

    def _pin(self, name, tensor):
        if name == "is_pinned":
            return hasattr(tensor.untyped_storage(), "is_page_locked")
        if _device_of(tensor) != CPU:
            raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
        if any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)):
            raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
        pinned = tensor.clone()
        pinned.untyped_storage().is_page_locked = True
        return pinned

    def _common_device(self, name, args, kwargs, inputs, devices):
        gpu = next((device for device in devices if device.type == "cuda"), None)
        if gpu is None:
            return CPU
        strangers = [tensor for tensor, device in zip(inputs, devices, strict=True) if device != gpu]
        if name in ("__getitem__", "__setitem__"):
            return self._indexed(name, gpu, *args)
        if name == "copy_":
            if strangers and not (kwargs.get("non_blocking") or args[2:]):
                self.wait()
            return devices[0]
        if name in ("split", "split_with_sizes", "narrow", "view", "reshape", "expand") and inputs[1:]:
            self.wait()  # the sizes are read as numbers
            return devices[0]
        writes_a_stranger = devices[0] != gpu and _is_in_place(name)
        are_numbers = all(tensor.dim() == 0 and _device_of(tensor) == CPU for tensor in strangers)
        if strangers and (writes_a_stranger or not are_numbers or name in _WITHOUT_HOST_NUMBERS):
            raise _mixed(name, gpu, _device_of(strangers[0]))
        return gpu

    def _indexed(self, name, gpu, tensor, index, value=None):
        """Positions may come from the host, which then waits for their copy. A mask's size must be read back."""
        device, parts = _device_of(tensor), index if isinstance(index, tuple) else (index,)
        bounds = [bound for part in parts if isinstance(part, slice) for bound in (part.start, part.stop)]
        positions = [part for part in parts if isinstance(part, Tensor) and (part.dim() or part.dtype == torch.bool)]
        numbers = [part for part in _tensors_in([*parts, *bounds]) if not part.dim()]
        if any(_device_of(part) not in (CPU, device) for part in positions):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        has_list = any(isinstance(part, list) for part in parts)
        is_foreign = isinstance(value, Tensor) and _device_of(value) != device
        if is_foreign and value.dim() and (positions or has_list):
            raise _mixed(name, device, _device_of(value))
        fills_a_mask = name == "__setitem__" and len(positions) == 1 and not isinstance(value, Tensor)
        if (
            has_list
            or is_foreign
            or any(_device_of(part) == gpu for part in numbers)
            or any(_device_of(part) != device or (part.dtype == torch.bool and not fills_a_mask) for part in positions)
        ):
            self.wait()
        return device

    def _check(self, function, name, args, kwargs, inputs, is_pinned):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert cuda device type tensor to numpy. Use Tensor.cpu() first")
        if is_pinned or "mkldnn" in str(getattr(function, "namespace", "")):
            raise RuntimeError(f"{name} is for tensors on the CPU")
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if name in _PRODUCTS and not (inputs[0].is_floating_point() or inputs[0].is_complex()):
            raise RuntimeError(f"{name} is not implemented for {inputs[0].dtype} on CUDA")
        repeats_by_tensor = name == "repeat_interleave" and (len(inputs) > 1 or len(args) + len(kwargs) == 1)
        if (
            name in _WAITING
            or (repeats_by_tensor and "output_size" not in kwargs)
            or (name == "where" and not args[1:])
        ):
            self.wait()
        if self.counts and (name in _PRODUCTS or name in _CUDNN) and inputs[0].dtype == torch.float32:
            library = getattr(torch.backends.cudnn, _CUDNN[name]) if name in _CUDNN else torch.backends.cuda.matmul
            if library.fp32_precision == "tf32":
                is_meant = _is_called_from("_rounded_product", "add_product")
                self._count(self.counts.on_tensor_cores if is_meant else self.counts.rounded)


def _is_in_place(name):
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def _mixed(name, one, other):
    return RuntimeError(f"Expected all tensors to be on the same device, but {name} found {one} and {other}")


@contextlib.contextmanager
def pretended_gpus(count=2, total_bytes=16 * 2**30):
    """Inside, torch sees `count` CUDA devices, in this thread and in all that start."""
    gpus, bootstrap = PretendedGPUs(count, total_bytes), threading.Thread._bootstrap_inner

    def in_new_thread(thread):
        with gpus:
            bootstrap(thread)

    def set_device(device):
        gpus.current = gpus.current if device == -1 else gpus._resolve(device).index

    @contextlib.contextmanager
    def on_device(device):
        before = gpus.current
        set_device(device)
        try:
            yield
        finally:
            gpus.current = before

    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "get_device_capability": lambda device=None: gpus.capability,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_120"],
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: count,
        "current_device": lambda: gpus.current,
        "set_device": set_device,
        "device": on_device,
        "synchronize": gpus.wait,
        "current_stream": lambda device=None: SimpleNamespace(
            record_event=lambda event=None: SimpleNamespace(synchronize=gpus.wait)
        ),
        "get_device_name": lambda device=None: "a pretended GPU",
        "get_device_properties": lambda device=None: SimpleNamespace(total_memory=total_bytes),
        "is_bf16_supported": lambda *_, **__: True,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch.backends.cuda, "cufft_plan_cache", gpus.fft_plans),
        mock.patch.multiple(dist, **_nccl()),
        mock.patch.object(torch.accelerator, "current_accelerator", lambda **_: None),  # the optimisers ask
        mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False),
        mock.patch.object(threading.Thread, "_bootstrap_inner", in_new_thread),
        _allowing_tf32(),
        gpus,
    ):
        _forget_tables()
        try:
            yield gpus
        finally:
            _forget_tables()


@contextlib.contextmanager
def _allowing_tf32():
    """As NVIDIA's containers do. It changes no value here, but `Counts.rounded` then shows where it would."""
    products = torch.backends.cuda.matmul
    before = products.allow_tf32, products.fp32_precision
    products.allow_tf32 = True
    try:
        yield
    finally:
        products.allow_tf32, products.fp32_precision = before


def _forget_tables():
    """The package keeps filters and networks by device. A pretended one must not serve a real GPU of the same name."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("ivector_torch.frontend", "ivector_torch.adaptation")):
            for value in vars(module).values():
                if "device" in getattr(value, "__annotations__", ()) and hasattr(value, "cache_clear"):
                    value.cache_clear()


def _nccl():
    """Gloo, with the demands of NCCL."""
    join, all_reduce, all_gather_object = dist.init_process_group, dist.all_reduce, dist.all_gather_object

    def join_by_gloo(backend, **options):
        assert backend == "nccl"
        join("gloo", **options)

    def reduce_on_the_device(tensor):
        assert tensor.device == torch.device("cuda", torch.cuda.current_device()) and tensor.is_contiguous()
        with torch._C.DisableTorchFunction():
            all_reduce(tensor)

    class HostPickler(pickle.Pickler):
        def persistent_id(self, value):
            assert not (isinstance(value, Tensor) and value.is_cuda), "it would arrive on the sender's device"

    def gather_from_the_host(values, value):
        HostPickler(io.BytesIO()).dump(value)
        with torch._C.DisableTorchFunction():
            all_gather_object(values, value)

    return {
        "init_process_group": join_by_gloo,
        "all_reduce": reduce_on_the_device,
        "all_gather_object": gather_from_the_host,
    }


if __name__ == "__main__":
    from ivector_torch.commands import main

    with pretended_gpus():
        main()
