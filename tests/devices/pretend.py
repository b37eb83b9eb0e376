"""A pretend accelerator: a torch device that computes on the CPU, and is as strict as CUDA and MPS together.

It refuses float64, mixed devices, CPU generators, `.numpy()`, operators that MPS lacks, and this library's non-blocking
uploads. It notes where the host waits for a value. It says nothing of a real device's kernels or speed.
"""

import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

import lightning_robust
from tests.support import quiet_trainer, run_on_ranks

NAME = "pretend"
DEVICE = f"{NAME}:0"
#: The library's line behind each wait so far, or "elsewhere".
waits: list[str] = []

_PACKAGE = str(Path(lightning_robust.__file__).parent)
_NOT_ON_MPS = {"special_ndtri", "_linalg_eigh"}
# The result, or its shape, depends on values that are still on the device.
_WAITING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "_linalg_check_errors"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_svd"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def run_with_device(function, *args):
    """Call a module-level function in a process that has the device, since torch cannot forget a backend."""
    return run_on_ranks(_install_and_call, function, *args, ranks=1)[0]


def device_trainer(**options):
    return quiet_trainer(accelerator=_Accelerator(), strategy=SingleDeviceStrategy(DEVICE), devices=1, **options)


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class _Backend(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA. There are two generators, so that seeding the wrong one shows."""

    def __init__(self):
        self.generators, self.current = [torch.Generator(), torch.Generator()], 0

    @contextmanager
    def device(self, device):
        before, self.current = self.current, self._index(device)
        yield
        self.current = before

    def manual_seed(self, seed):
        self.generators[self.current].manual_seed(seed)

    def manual_seed_all(self, seed):
        for generator in self.generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device=NAME):
        return self.generators[self._index(device)].get_state()

    def set_rng_state(self, state, device=NAME):
        self.generators[self._index(device)].set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def _index(self, device):
        index = device if isinstance(device, int) else torch.device(device).index
        return self.current if index is None else index


class _DeviceTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("MPS has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _compute(operator, *args, **(kwargs or {}))

    # With these two, `Module.to` swaps a parameter's contents and keeps the object, as it does on a real device.
    def __tensor_flatten__(self):
        return ["on_host"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return _DeviceTensor(parts["on_host"])

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __repr__(self):
        return f"{self.on_host!r} on {DEVICE}"

    def tolist(self):
        return self.detach().cpu().tolist()


def _compute(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    if name == "_copy_from":
        return _compute(torch.ops.aten.copy_.default, args[1], args[0], *args[2:])
    if name == "_conj":  # The wrapper would lose a lazy conjugation.
        return torch.conj_physical(args[0])
    # Inference mode hands over composite operators whole.
    if (parts := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return parts
    is_download = kwargs.get("device") == torch.device("cpu") or (name == "copy_" and args[0].is_cpu)
    _check(name, args, kwargs)
    masks = name in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
    if is_download or masks or name in _WAITING:
        lines = [frame for frame in _frames() if frame.filename.startswith(_PACKAGE)]
        waits.append(f"{Path(lines[0].filename).name}:{lines[0].lineno}" if lines else "elsewhere")
    given = {id(leaf.on_host): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _DeviceTensor)}
    host_args, host_kwargs = tree_map_only(_DeviceTensor, lambda tensor: tensor.on_host, (args, kwargs))
    if "device" in kwargs:
        host_kwargs["device"] = "cpu"
    with _drawing(torch.Tag.nondeterministic_seeded in operator.tags):
        result = operator(*host_args, **host_kwargs)
    if is_download:
        return result

    def on_device(values):
        if operator._schema.is_mutable and id(values) in given:
            tensor = given[id(values)]
            if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
                with torch.no_grad():
                    tensor.data = _DeviceTensor(values)
            return tensor
        # A view is an inference tensor just if its base is.
        with torch.inference_mode(args[0].is_inference() if operator.is_view else torch.is_inference_mode_enabled()):
            return _DeviceTensor(values)

    return tree_map_only(Tensor, on_device, result)


def _check(name, args, kwargs):
    if name in _NOT_ON_MPS:
        raise NotImplementedError(f"MPS has no {name}.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{name} got a CPU generator for a tensor on the device.")
    if name == "copy_":
        if args[1].is_cpu and any(args[2:]):
            caller = next(frame for frame in _frames() if frame.filename != __file__)
            if caller.filename.startswith(_PACKAGE):
                raise RuntimeError("A non-blocking upload may read its source after that is freed.")
        return
    # The CPU may supply scalars, and indices into a tensor on the device.
    operands = tree_leaves((args[0], args[2:]) if name in _INDEXING else (args, kwargs))
    writes_to_host = name.endswith("_") and isinstance(args[0], Tensor) and args[0].is_cpu
    if writes_to_host or any(isinstance(leaf, Tensor) and leaf.is_cpu and leaf.ndim for leaf in operands):
        raise RuntimeError(f"{name} expected all tensors to be on the same device.")


def _frames():
    """Innermost first."""
    return traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)


@contextmanager
def _drawing(is_random):
    """Lends the device's random state to the CPU's kernels."""
    if not is_random:
        yield
        return
    backend = torch.get_device_module(NAME)
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(backend.get_rng_state())
        yield
        backend.set_rng_state(torch.get_rng_state())


def _install_and_call(function, *args):
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    # Tensors that are made on the device have no wrapped argument to dispatch on.
    kernels = torch.library.Library("aten", "IMPL")
    for name in ("empty", "empty_strided", "arange", "eye", "linspace", "randperm", "_copy_from"):
        packet = getattr(torch.ops.aten, name)
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            if not operator._schema.is_mutable:
                kernels.impl(operator, partial(_compute, operator), "PrivateUse1")
    # Autograd has no thread for this device. Per call, because leaving inference mode turns threads back on.
    for name in ("grad", "backward"):
        setattr(torch.autograd, name, torch.autograd.set_multithreading_enabled(False)(getattr(torch.autograd, name)))
    return function(*args)
