"""What a fused step is, and the draws from torch's generator that steps share."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from feedrate.media.image.transforms.deferred import call_on
from feedrate.media.image.transforms.pending import Form, PendingImage
from feedrate.media.jit import Kernel

Params = dict[str, Any] | None
"""The parameters with which a v2 step changes boxes and masks, or None if it leaves them."""

ON_LEVELS: Mapping[Form, Form] = {"pillow": "pillow", "uint8": "uint8"}
ON_PILLOW: Mapping[Form, Form] = {"pillow": "pillow"}

_POINT = torch.empty((), device="cpu")
_INTERPOLATIONS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


class BatchedOp(NamedTuple):
    """An operation as numbers, in the form that `kernels.augment_batch` takes."""

    kind: int
    numbers: tuple[Any, ...]
    padding: tuple[Any, ...] = ()


class FusedStep(NamedTuple):
    """How to fuse one class of transform.

    The functions read a transform's options at each call, so a change to them takes effect at once.
    """

    apply: Callable[[Any, PendingImage], Params]
    """Draws exactly what the transform draws, and edits the image to give its pixels.

    It may return `NotImplemented` before it draws, to have the transform run as it is.
    """
    forms: Mapping[Form, Form] | Callable[[Any], Mapping[Form, Form]] = ON_LEVELS
    """Maps each form of input for which it can be fused to the form of its output."""
    accepts: Callable[[Any, Form], object] = lambda transform, form: True
    """Says whether the transform's options can be fused. Those that it refuses are left to it."""
    kernels: tuple[Kernel, ...] = ()
    """The kernels to load before workers start."""
    takes_targets: bool = True
    """Whether the transform accepts boxes and masks beside the image."""
    is_conversion: bool = False
    """Whether it draws nothing, and changes every image in the same way."""
    batched_op: Callable[[Any], BatchedOp | None] = lambda transform: None
    move_mask: Callable[[NDArray[Any], dict[str, Any], PendingImage], NDArray[Any]] | None = None
    """Moves a mask as `apply` has just moved the image, faster than v2's own `transform` would."""

    def form_after(self, transform: Any, form: Form) -> Form | None:
        """Return the form of the output, or None if the transform cannot be fused on `form`."""
        output = (self.forms(transform) if callable(self.forms) else self.forms).get(form)
        return output if output and self.accepts(transform, form) else None


class Container(NamedTuple):
    """How to look into one class of transform that only runs others."""

    choose: Callable[[Any], Iterable[Any]] | None = None
    """Draws the steps to run, in their order. Without it, all of them run."""
    steps: Callable[[Any], Iterable[Any]] = lambda transform: transform.transforms
    makes_views: bool = False
    """Whether each step gets the same image, and the result is a list."""


def through_pillow(*kernels: Kernel) -> FusedStep:
    """Fuse a transform that uses only those of Pillow's methods that `deferred` has kernels for."""
    return FusedStep(lambda step, image: call_on(image, step), ON_PILLOW, kernels=kernels)


def in_both_versions(steps: Mapping[str, FusedStep]) -> dict[str, FusedStep]:
    """Name steps for v2 and for v1, whose steps on a tensor have arithmetic of their own."""
    return {f"v2.{name}": step for name, step in steps.items()} | {
        f"v1.{name}": step._replace(forms=ON_PILLOW) if step.forms is ON_LEVELS else step
        for name, step in steps.items()
    }


def is_v2(transform: Any) -> bool:
    return isinstance(transform, v2.Transform)


def interpolation_of(transform: Any) -> str:
    """Return a torchvision step's interpolation by name, however it was given."""
    value = getattr(transform.interpolation, "value", transform.interpolation)
    return str(_INTERPOLATIONS.get(value, value))


def fill_of(transform: Any, image: PendingImage) -> Any:
    """Return a torchvision step's `fill`, which v2 may have for each type of input."""
    if not is_v2(transform):
        return transform.fill
    tensor = tv_tensors.Image if image.is_tv_tensor else torch.Tensor
    fills = transform._fill
    return fills.get(Image.Image if image.form == "pillow" else tensor, fills.get("others"))


def size_proxy(image: PendingImage) -> torch.Tensor:
    """Return a tensor of the image's size, for torchvision to draw parameters for."""
    return _POINT.expand(3, image.height, image.width)


class _Draws(threading.local):
    """Draws single numbers as torchvision does. Reusing the tensors is three times as fast."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._float = torch.empty(1, dtype=torch.float32, device="cpu")
            self._int = torch.empty(1, dtype=torch.int64, device="cpu")

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return self._float.uniform_(low, high).item()

    def log_uniform(self, low: float, high: float) -> float:
        """Return the exponential of a uniform number, in single precision."""
        return self._float.uniform_(low, high).exp_().item()

    def below(self, count: int) -> int:
        return int(self._int.random_(0, count).item())

    def happens(self, probability: float) -> bool:
        return self._float.uniform_().item() < single(probability)


draw = _Draws()


def single(value: float) -> float:
    """Round to single precision, as torch does when it compares a number with a draw."""
    return float(np.float32(value))
