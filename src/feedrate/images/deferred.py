"""A Pillow image that is decoded only when a step looks at its pixels.

A step of the user's that only crops and flips, as one that follows boxes does, thus leaves the rest
of a JPEG undecoded. Pillow reaches all pixels through `im`.
"""

import copy
from typing import TYPE_CHECKING, Any

from PIL import Image

if TYPE_CHECKING:
    from feedrate.images.view import View


class Deferred(Image.Image):
    view: "View | None" = None
    """What it shows, until it is loaded."""
    _info: dict[Any, Any]

    @classmethod
    def of(cls, view: "View") -> "Deferred":
        image = cls()
        image._mode, image._size, image.view = "RGB", (view.width, view.height), view
        return image

    @property
    def info(self) -> dict[Any, Any]:
        self._decode()
        return self._info

    @info.setter
    def info(self, value: dict[Any, Any]) -> None:
        self._decode()
        self._info = value

    @property
    def im(self) -> Any:
        self._decode()
        return self._im

    @im.setter
    def im(self, value: Any) -> None:
        self._im, self.view = value, None

    def crop(self, box: Any = None) -> Image.Image:
        if self.view and box is not None:
            left, top, right, bottom = (round(float(edge)) for edge in box)
            if 0 <= left < right <= self.width and 0 <= top < bottom <= self.height:
                view = copy.copy(self.view)
                view.crop(top, left, bottom - top, right - left)
                return Deferred.of(view)
        return super().crop(box)

    def transpose(self, method: Image.Transpose) -> Image.Image:
        rows = method == Image.Transpose.FLIP_TOP_BOTTOM
        if not (self.view and (rows or method == Image.Transpose.FLIP_LEFT_RIGHT)):
            return super().transpose(method)
        view = copy.copy(self.view)
        view.flip(rows=rows)
        return Deferred.of(view)

    def _decode(self) -> None:
        if self.view:
            image = self.view.picture()
            self.im, self._info, self.readonly = image.im, image.info, image.readonly
