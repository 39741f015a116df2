"""A second device without a GPU: `sim` tensors hold their data on the CPU, and follow CUDA's rules on mixing devices.

`recording()` lists the kernels that ran there, and the times that CUDA would have made the host wait. It shows nothing
of CUDA's own kernels: neither their speed nor their rounding. It needs the Python backends of torch 2.10 or later.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import torch
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch

IS_AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
aten, _CPU = torch.ops.aten, torch.device("cpu")

_TAKES_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view, aten.unsqueeze_}
_NO_KERNEL |= {aten._local_scalar_dense}
_WAITS = {aten._local_scalar_dense: 1, aten.nonzero: 1, aten.masked_select: 1, aten.equal: 1, aten.bincount: 2}
_WAITS |= {aten._unique2: 1, aten.unique_consecutive: 1, aten.unique_dim: 1, aten.isin: 1}


class Launch(NamedTuple):
    op: str
    shapes: list[tuple[int, ...]]
    dtypes: list[torch.dtype]


@dataclass
class Record:
    launches: list[Launch] = field(default_factory=list)
    waits: Counter[str] = field(default_factory=Counter)


_records: list[Record] = []
_libraries = []


@contextmanager
def recording():
    _records.append(Record())
    try:
        yield _records[-1]
    finally:
        _records.pop()


@cache
def simulated_device():
    """Registers the device with torch, for the rest of the process."""
    backend_registration._setup_privateuseone_for_python_backend("sim")
    torch.sim.is_available = lambda: False  # or later tests' data loaders would pin memory for it
    torch.sim.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    fallback, factories = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(_call, "PrivateUse1")
    factories.impl("_copy_from", lambda source, to, *rest: _call(aten.copy_.default, to, source, *rest), "PrivateUse1")
    for op in (aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default):
        factories.impl(op, partial(_call, op), "PrivateUse1")
    autocast = torch.library.Library("_", "IMPL")
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch.serialization.add_safe_globals([_from_host])
    _libraries.extend([fallback, factories, autocast])  # their kernels go when they do
    return torch.device("sim", 0)


class Sim(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = host.shape, host.stride(), host.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=simulated_device())
        self.host = host
        return self

    def __repr__(self):
        return f"sim({self.host!r})"

    def __reduce_ex__(self, protocol):
        return _from_host, (self.host,)

    def __deepcopy__(self, memo):
        return Sim(self.host.clone())

    def as_subclass(self, cls):
        return self

    def tolist(self):
        for record in _records:
            record.waits["tolist"] += 1
        return self.host.tolist()

    def numpy(self):
        raise TypeError("can't convert a sim device tensor to numpy")

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _call(func, *args, **kwargs or {})


def _from_host(host):
    return Sim(host)


# These functions run for every op, and so take much of the suite's time: hence no pytrees, and no idle contexts.
def _unwrapped(values, tensors):
    """`values` with the hosts in place of the `sim` tensors. It adds all tensors to `tensors`."""
    hosts = []
    for value in values:
        if type(value) is Sim:
            tensors.append(value)
            value = value.host
        elif type(value) in (list, tuple):
            value = _unwrapped(value, tensors)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
        hosts.append(value)
    return hosts


def _wrapped(result, written):
    """`written` has the arguments that the op may have changed, by the ids of their hosts."""
    if isinstance(result, torch.Tensor):
        return _resized(written[id(result)], result) if id(result) in written else Sim(result)
    if isinstance(result, (list, tuple)):
        items = [_wrapped(item, written) for item in result]
        return tuple(items) if isinstance(result, tuple) else items
    return result


def _in_mode(inference, function, /, *args, **kwargs):
    if inference == torch.is_inference_mode_enabled():
        return function(*args, **kwargs)
    with torch._C._InferenceMode(inference):
        return function(*args, **kwargs)


def _call(func, /, *args, **kwargs):
    decomposes, is_mutable = _traits(func)
    if decomposes:
        return func.decompose(*args, **kwargs)
    tensors = []
    host_args = _unwrapped(args, tensors)
    host_kwargs = dict(zip(kwargs, _unwrapped(kwargs.values(), tensors))) if kwargs else {}
    on_device = on_host = is_inference = to_host = False
    for tensor in tensors:
        if type(tensor) is Sim:
            on_device, is_inference = True, is_inference or tensor.host.is_inference()
        elif tensor.ndim:
            on_host = True
    if is_mixed := on_device and on_host:
        op = func.overloadpacket
        if op is not aten.copy_ and not (op in _TAKES_HOST_INDICES and isinstance(args[0], Sim)):
            raise RuntimeError(f"Expected all tensors to be on the same device in {func}")
    if kwargs.get("device") is not None:
        to_host, host_kwargs["device"] = torch.device(kwargs["device"]).type == "cpu", _CPU
    result = _in_mode(is_inference, func._op, *host_args, **host_kwargs)
    for record in _records:
        _note(record, func, args, kwargs, tensors, crosses=to_host or is_mixed)
    if to_host:
        return result
    written = {id(getattr(tensor, "host", tensor)): tensor for tensor in tensors} if is_mutable else {}
    if func.is_view:
        return _in_mode(args[0].is_inference(), _wrapped, result, written)
    return _wrapped(result, written)


@cache
def _traits(func):
    return func._can_decompose(), func._schema.is_mutable


def _note(record, func, args, kwargs, tensors, crosses):
    op = func.overloadpacket
    is_async = kwargs.get("non_blocking") or (op is aten.copy_ and args[2:] == (True,))
    waits = _WAITS.get(op, 0) + bool(crosses and not is_async)
    waits += 2 * (op is aten.repeat_interleave and kwargs.get("output_size") is None)
    waits += op in _TAKES_HOST_INDICES and any(index is not None and index.dtype is torch.bool for index in args[1])
    if waits:
        record.waits[op.__name__] += waits
    if not func.is_view and op not in _NO_KERNEL:
        record.launches.append(Launch(op.__name__, [tuple(x.shape) for x in tensors], [x.dtype for x in tensors]))


def _resized(tensor, host):
    """`tensor`, after an op in place has given its data the shape of `host`."""
    if isinstance(tensor, Sim) and (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        with no_dispatch():
            storage = Sim(host).untyped_storage()
            torch._C._set_meta_in_tls_dispatch_include(True)
            try:
                tensor.set_(storage, host.storage_offset(), host.shape, host.stride())
            finally:
                torch._C._set_meta_in_tls_dispatch_include(False)
    return tensor
