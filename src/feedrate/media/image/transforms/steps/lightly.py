"""lightly's transforms, which wrap torchvision's. Each is named by the class of its `__call__`."""

from feedrate.media.image.kernels import resample
from feedrate.media.image.transforms import adjustments
from feedrate.media.image.transforms.steps.base import Container, FusedStep, through_pillow

_WRAPPERS = (
    *("BYOLView1Transform", "BYOLView2Transform", "DINOViewTransform", "IBOTViewTransform"),
    *("MSNViewTransform", "SimCLRViewTransform", "SimSiamViewTransform", "SmoGViewTransform"),
    *("SwaVViewTransform", "VICRegViewTransform", "IJEPATransform", "RandomRotateDegrees"),
    "ToTensor",
)

STEPS: dict[str, FusedStep | Container] = {
    **{f"lightly.{name}": Container(steps=lambda step: [step.transform]) for name in _WRAPPERS},
    "lightly.MultiViewTransform": Container(makes_views=True),
    "lightly.GaussianBlur": through_pillow(*resample.KERNELS),
    "lightly.RandomSolarization": through_pillow(*adjustments.TABLE_KERNELS),
    "lightly.RandomRotate": through_pillow(),
}
