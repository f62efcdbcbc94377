"""The arguments that say how to read a source, which every dataset and `pack` share."""

import os
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypedDict, get_args

from feedrate.catalog.names import IMAGES, SampleFileTypes
from feedrate.errors import InputError

BoxFormat = Literal["xyxy", "xywh", "cxcywh"]

_EXCLUSIVE = (
    *(("target", other) for other in ("label", "label_separator", "classes", "masks")),
    *(("masks", other) for other in ("label", "label_separator")),
)


class SourceOptions(TypedDict, total=False):
    """The keyword arguments as a user gives them. `ImageDataset` documents each."""

    label: str | None
    label_separator: str | None
    target: str | Iterable[str] | None
    classes: Iterable[str | int] | None
    split: str | None
    config: str | None
    path_column: str | None
    file_root: str | os.PathLike[str] | None
    boxes: BoxFormat | Literal[False] | None
    masks: str | os.PathLike[str] | bool | Callable[[str], object] | None
    keypoints: bool
    crowds: bool


@dataclass(frozen=True)
class TargetChoice:
    """Which columns make the target. A source may state a choice, and the caller's overrides it."""

    label: str | None = None
    label_separator: str | None = None
    target: str | tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Request:
    """The validated `SourceOptions`, and which files are samples."""

    wanted: SampleFileTypes = IMAGES
    choice: TargetChoice = field(default_factory=TargetChoice)
    split: str | None = None
    config: str | None = None
    path_column: str | None = None
    file_root: str | None = None
    boxes: BoxFormat | Literal[False] | None = None
    masks: str | bool | Callable[[str], object] = False
    keypoints: bool = False
    crowds: bool = False
    is_valid_file: Callable[[str], object] | None = None

    @classmethod
    def of(
        cls,
        options: SourceOptions,
        wanted: SampleFileTypes = IMAGES,
        is_valid_file: Callable[[str], object] | None = None,
    ) -> "Request":
        if unknown := options.keys() - SourceOptions.__optional_keys__:
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        masks = options.get("masks") or False
        if (boxes := options.get("boxes")) not in (None, False, *get_args(BoxFormat)):
            raise InputError(f'boxes must be "xyxy", "xywh", "cxcywh" or False: {boxes!r}')
        return cls(
            wanted,
            _choice(options),
            split=_text(options, "split"),
            config=_text(options, "config"),
            path_column=_text(options, "path_column"),
            file_root=_text(options, "file_root"),
            boxes=boxes,
            masks=masks
            if isinstance(masks, bool) or callable(masks)
            else str(_text(options, "masks")),
            keypoints=bool(options.get("keypoints")),
            crowds=bool(options.get("crowds")),
            is_valid_file=is_valid_file,
        )

    def lists_as_classes(self, names: Iterable[str]) -> bool:
        """Whether the caller has said that these folders or archives are classes."""
        return set(names) <= set(self.choice.classes or ())


def _choice(options: SourceOptions) -> TargetChoice:
    target = options.get("target")
    choice = TargetChoice(
        label=_text(options, "label"),
        label_separator=_text(options, "label_separator"),
        target=_text(options, "target") if isinstance(target, str) else _names(target, "target"),
        classes=_names(options.get("classes"), "classes") or None,  # As a source without any has.
    )
    if choice.target == ():
        raise InputError("target must be a column's name, or a list of some.")
    given = [name for name, value in asdict(choice).items() if value]
    given += ["masks"] if options.get("masks") else []
    for first, second in _EXCLUSIVE:
        if first in given and second in given:
            raise InputError(f"{first}= chooses the targets, so it cannot go with {second}=.")
    return choice


def _text(options: Mapping[str, Any], name: str) -> str | None:
    value = options.get(name)
    if value is not None and not (isinstance(value, str | os.PathLike) and os.fspath(value)):
        raise InputError(f"{name} must be text that is not empty: {value!r}")
    return None if value is None else str(os.fspath(value))


def _names(values: object, name: str) -> tuple[str, ...] | None:
    if values is None:
        return None
    if not isinstance(values, Iterable) or isinstance(values, str | Set | Mapping):
        raise InputError(f"{name} must be a list of names, in their order: {values!r:.80}")
    return tuple(map(str, values))
