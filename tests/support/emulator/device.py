"""A tensor subclass that poses as cuda:0, with its data in the host's memory.

It refuses to mix devices, and counts what a real one would feel: the host's waits, copies over the
bus, and torch's operations. New memory holds garbage, and so does the target of a copy to the host
until someone has waited for it. All work is done at once, so streams cannot be out of order.
"""

import collections
import contextlib
import functools
import threading
import types
import typing
import weakref

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda:0")
GARBAGE = 0xA5

counts = collections.Counter()  # Of "waits", "copies", "operations" and "launches".
launched = set()

aten = torch.ops.aten
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2}
_INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
_FREE = {aten.empty_like, aten.new_empty, aten.new_empty_strided, aten._unsafe_view, aten.set_}
_FACTORIES = "empty zeros ones full arange tensor as_tensor rand randn randint randperm"
_to, _empty = torch.Tensor.to, torch.empty
_unseen = torch._C._DisableTorchDispatch


class Memory:
    """Of the tensors that were made on the device or copied to it. A test may set the limit."""

    used = peak = 0
    limit = 2**62

    def take(self, tensor):
        if self.used + (size := tensor.nbytes) > self.limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(tensor.untyped_storage(), self.give_back, size).atexit = False

    def give_back(self, size):
        self.used -= size


memory = Memory()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_cpu = GPU, True, False

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, operation.overloadpacket
        if packet is aten.copy_ and type(args[0]) is not type(args[1]):
            return _copy_across(*args, **kwargs)
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(map(_must_not_mix, given)):
            if packet not in _INDEXING or not isinstance(args[0], cls):
                raise RuntimeError(f"{operation} expected all tensors to be on the same device")
            counts["waits"] += 1  # Indices on the host are copied first.
        is_masked = packet in _INDEXING and any(t.dtype == torch.bool for t in given[1:])
        counts["waits"] += packet in _WAITING or is_masked
        counts["operations"] += not (operation.is_view or packet in _FREE)
        with _unseen():
            result = operation(*args, **kwargs)
            return tree_map_only(torch.Tensor, _posing, result)

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.detach().cpu().tolist()

    def record_stream(self, stream):
        pass

    def __deepcopy__(self, memo):
        copy = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy

    def __repr__(self):
        return f"OnDevice({_plain(self)})"


def _must_not_mix(tensor):
    if isinstance(tensor, OnDevice) or tensor.dim() == 0:
        return False
    # For an unused output, autograd's C++ makes zeros where the data really is.
    return torch._C._current_graph_task_id() == -1 or bool(tensor.any())


def _posing(tensor):
    return tensor if isinstance(tensor, OnDevice) else torch.Tensor._make_subclass(OnDevice, tensor)


def _plain(tensor):
    with _unseen():
        return tensor.detach()


def _spoil(tensor):
    tensor.untyped_storage().fill_(GARBAGE)
    return tensor


def _count_copy(on_host, non_blocking):
    """Returns whether the host goes on at once."""
    goes_on = non_blocking and vars(on_host).get("pinned", False)
    counts["copies"] += 1
    counts["waits"] += not goes_on
    return goes_on


def _copy_across(target, source, non_blocking=False):
    to_host = isinstance(source, OnDevice)
    goes_on = _count_copy(target if to_host else source, non_blocking)
    with _unseen():
        if to_host and goes_on:
            Event.arriving.append((_spoil(target).detach(), _plain(source).clone()))
        else:
            target.copy_(source)
    return target


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, non_blocking):
        to_host = isinstance(tensor, OnDevice)
        _count_copy(tensor, non_blocking and not to_host)
        copy = _plain(tensor).clone()
        if not to_host:
            memory.take(copy)
        return copy if to_host else _posing(copy)

    @staticmethod
    def backward(ctx, gradient):
        return _Transfer.apply(gradient, False), None


def _is_gpu(device):
    return device is not None and (isinstance(device, int) or torch.device(device).type == "cuda")


def _moved(tensor, *args, copy=False, **kwargs):
    """`Tensor.to`."""
    if args and isinstance(args[0], torch.Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and _is_gpu(device) != isinstance(tensor, OnDevice):
        tensor, copy = _Transfer.apply(tensor, non_blocking), False
    elif not isinstance(tensor, OnDevice):
        return _to(tensor, *args, copy=copy, **kwargs)
    return _to(tensor, dtype or tensor.dtype, copy=copy)


def _replace_data(parameter, moved, swap=torch.utils.swap_tensors):
    """For `Module.to`, which by default would keep each parameter's class, and so its device."""
    if parameter.is_cuda == moved.is_cuda:
        parameter.data = moved.data
    else:
        swap(parameter, moved)


def _factory(make):
    @functools.wraps(make)
    def on_any_device(*args, device=None, pin_memory=False, **kwargs):
        if not _is_gpu(device):
            tensor = make(*args, device=device, **kwargs)
            if pin_memory:
                tensor.pinned = True
            return tensor
        trains = kwargs.pop("requires_grad", False)
        tensor = make(*args, device="cpu", **kwargs)
        if make.__name__ in ("tensor", "as_tensor"):
            return tensor.to(GPU).requires_grad_(trains)
        memory.take(tensor)
        counts["operations"] += make is not _empty
        return _posing(_spoil(tensor) if make is _empty else tensor).requires_grad_(trains)

    return on_any_device


class Event:
    """Copies to the host arrive only when someone waits."""

    arriving: typing.ClassVar = collections.deque()
    arrived = 0
    lock = threading.RLock()

    def __init__(self):
        with Event.lock:
            self._after = Event.arrived + len(Event.arriving)

    def query(self):
        return Event.arrived >= self._after

    def synchronize(self):
        counts["waits"] += 1
        # A finalizer may wait at any moment, even while a DTensor works out shapes on fake tensors.
        with Event.lock, torch.inference_mode(), unset_fake_temporarily():
            while not self.query():
                target, source = Event.arriving.popleft()
                target.copy_(source)
                Event.arrived += 1


class Stream:
    device, cuda_stream = GPU, 0

    def __init__(self, device=None):
        pass

    def record_event(self):
        return Event()

    def wait_event(self, event):
        pass

    wait_stream = wait_event

    def synchronize(self):
        Event().synchronize()


def install():
    from zch.nn import anchors

    for name in _FACTORIES.split():
        setattr(torch, name, _factory(getattr(torch, name)))
    torch.Tensor.to = _moved
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.utils.swap_tensors = _replace_data
    torch.Tensor.cpu = lambda tensor: tensor.to("cpu")
    torch.Tensor.cuda = lambda tensor, device=None, **kwargs: tensor.to(GPU, **kwargs)
    torch.Tensor.get_device = lambda tensor: 0 if tensor.is_cuda else -1
    stream = Stream()
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "current_stream": stream,
        "get_device_capability": (9, 0),
        "get_device_name": "emulated GPU",
        "get_device_properties": types.SimpleNamespace(total_memory=2**33),
        **dict.fromkeys(["device", "stream"], contextlib.nullcontext()),
        **dict.fromkeys(["set_device", "set_stream", "manual_seed_all", "empty_cache"]),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream, torch.cuda.synchronize = Stream, lambda *_: stream.synchronize()
    torch.backends.cuda.is_built = anchors.cuda_in_use = lambda: True
