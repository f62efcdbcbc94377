"""torchvision's transforms that run others: all, by chance, one of them, or in a random order."""

import random
from collections.abc import Iterable
from typing import Any

import torch

from feedrate.media.image.transforms.steps.base import Container, draw, single


def _apply_v1(transform: Any) -> Iterable[Any]:
    return transform.transforms if draw.uniform() <= single(transform.p) else ()


def _apply_v2(transform: Any) -> Iterable[Any]:
    return transform.transforms if draw.happens(transform.p) else ()


def _choice_v1(transform: Any) -> Iterable[Any]:
    return random.choices(transform.transforms, transform.p)


def _choice_v2(transform: Any) -> Iterable[Any]:
    return [transform.transforms[int(torch.tensor(transform.p).multinomial(1))]]


def _order_v1(transform: Any) -> Iterable[Any]:
    random.shuffle(steps := list(transform.transforms))
    return steps


def _order_v2(transform: Any) -> Iterable[Any]:
    return [transform.transforms[at] for at in torch.randperm(len(transform.transforms)).tolist()]


STEPS = {
    "v1.Compose": Container(),
    "v2.Compose": Container(),
    "v1.RandomApply": Container(_apply_v1),
    "v2.RandomApply": Container(_apply_v2),
    "v1.RandomChoice": Container(_choice_v1),
    "v2.RandomChoice": Container(_choice_v2),
    "v1.RandomOrder": Container(_order_v1),
    "v2.RandomOrder": Container(_order_v2),
}
