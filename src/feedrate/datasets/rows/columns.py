"""Checks `columns=` and `media=`, and settles what each column in use means."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import replace

from feedrate.catalog.names import quoted
from feedrate.catalog.rows import Feature, Rows
from feedrate.errors import InputError
from feedrate.media import mediums
from feedrate.media.mediums.base import Medium

MEDIUMS = {"file": Medium("file"), **mediums.discover()}


def medium_of(feature: Feature) -> Medium:
    """Return a column's medium. One that we do not know, such as PDF, gives plain files."""
    return MEDIUMS.get(feature.medium or "", MEDIUMS["file"])


def column_names(columns: object) -> list[str] | None:
    if columns is None or isinstance(columns, str):
        return None if columns is None else [columns]
    names = list(columns) if isinstance(columns, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"columns must be a list of one or more names: {columns!r:.80}")
    return sorted(names) if isinstance(columns, Set) else names


def checked_media(media: object) -> Mapping[str, str | None]:
    if media is None:
        return {}
    if not isinstance(media, Mapping) or not all(m in [*MEDIUMS, None] for m in media.values()):
        raise InputError(
            f"media must map names of columns to {quoted(MEDIUMS)} or None: {media!r:.80}"
        )
    return media


def features_in_use(
    source: Rows, names: list[str] | None, media: Mapping[str, str | None], upright: bool | None
) -> dict[str, Feature]:
    """Return the feature of each column in use, as the caller's options change it."""
    features = {name: source.feature(name) for name in names or source.features}
    if not features:
        raise InputError(f"{source.name} has no columns.")
    for name, medium in media.items():
        if source.feature(name).medium != medium or not medium:
            features |= {name: Feature(medium)} if name in features else {}
    if upright is None:
        return features
    return {name: _with_orientation(each, upright) for name, each in features.items()}


def _with_orientation(feature: Feature, upright: bool) -> Feature:
    if feature.medium:
        return replace(feature, options={**feature.options, "exif_transpose": upright})
    return replace(
        feature,
        item=feature.item and _with_orientation(feature.item, upright),
        fields={name: _with_orientation(each, upright) for name, each in feature.fields.items()},
    )
