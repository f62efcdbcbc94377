"""Pickles a batch with its tensors and arrays apart, so that large ones stay in shared memory."""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import numpy as np
import torch

from feedrate.loader.transport.buffers import Arena, Bytes
from feedrate.torch_internals import is_wrapper_subclass

BufferRef = tuple[int, int, int]
"""A block's number, an offset in it, and a size."""


def encode(value: object, arena: Arena | None = None) -> tuple[bytes, list[BufferRef]]:
    """Return the pickle, and where its large buffers lie.

    The arena holds those for the receiver.
    """
    apart: list[Bytes] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if arena is None or buffer.raw().nbytes < arena.smallest:
            return True
        apart.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    try:
        payload = _dump(_Pickler, value, in_band)
    except (pickle.PicklingError, AttributeError):  # A class that cannot be imported.
        apart.clear()
        payload = _dump(CodePickler, value, in_band)
    return payload, [_place(data, arena) for data in apart] if arena else []


def decode(payload: bytes, buffers: Iterable[Bytes] = ()) -> Any:
    return pickle.loads(payload, buffers=buffers)


def _dump(pickler: Any, value: object, in_band: Callable[[pickle.PickleBuffer], bool]) -> bytes:
    file = io.BytesIO()
    pickler(file, protocol=5, buffer_callback=in_band).dump(value)
    return file.getvalue()


def _place(data: Bytes, arena: Arena) -> BufferRef:
    while (held := arena.hold(data)) is None:
        copy = arena.take(len(data))
        copy[:] = data
        data = copy
    return *held, len(data)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _reduce(value)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also pickles the classes and functions that cannot be imported."""

    def reducer_override(self, value: Any) -> Any:
        reduced = _reduce(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is just its bytes, in the host's memory."""
    special = tensor.is_nested or tensor.is_quantized or is_wrapper_subclass(tensor)
    return tensor.is_cpu and tensor.layout is torch.strided and not special


def bytes_of(values: torch.Tensor | np.ndarray[Any, Any] | np.generic) -> memoryview:
    """Return the items of a plain tensor or of an array, in row-major order."""
    if isinstance(values, torch.Tensor):
        dense = values.detach().resolve_conj().resolve_neg().contiguous()
        return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _reduce(value: Any) -> Any:
    if type(value) is np.ndarray and not (value.flags.writeable and value.flags.forc):
        return value.copy().__reduce_ex__(5)
    if not (isinstance(value, torch.Tensor) and is_plain(value) and value.numel()):
        return NotImplemented
    kind = type(value)
    if kind is not torch.Tensor or vars(value):
        if kind.__reduce_ex__ is not torch.Tensor.__reduce_ex__ or hasattr(kind, "__slots__"):
            return NotImplemented
        return _as_subclass, (value.as_subclass(torch.Tensor), kind, vars(value))
    # The usual tensor goes by way of NumPy, in a fifth of the calls into torch.
    with contextlib.suppress(TypeError, RuntimeError):  # Such as a dtype that NumPy lacks.
        if not value.requires_grad and (array := value.numpy()).flags.c_contiguous:
            buffer = pickle.PickleBuffer(array.data)
            return _from_array, (array.shape, array.dtype.str, buffer, array.strides)
    dense = value.detach().resolve_conj().resolve_neg()
    if not dense.is_contiguous():
        outer_first = sorted(range(dense.ndim), key=dense.stride, reverse=True)
        if not dense.permute(outer_first).is_contiguous():
            dense = dense.contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    layout = (dense.dtype, tuple(dense.shape), dense.stride(), value.requires_grad)
    return _as_tensor, (pickle.PickleBuffer(data.data), *layout)


def _from_array(
    shape: tuple[int, ...], dtype: str, data: Any, strides: tuple[int, ...]
) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, data, strides=strides))


def _as_tensor(
    data: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], grad: bool
) -> torch.Tensor:
    tensor = torch.frombuffer(data, dtype=dtype).as_strided(shape, strides)
    return tensor.detach().requires_grad_(grad)


def _as_subclass(tensor: torch.Tensor, kind: Any, attributes: dict[str, Any]) -> Any:
    rebuilt = tensor.as_subclass(kind)
    vars(rebuilt).update(attributes)
    return rebuilt
