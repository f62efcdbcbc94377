import math

import numpy as np
import pytest
import torch

from feedrate.errors import DecodeError, InputError
from feedrate.media.video.sampling import ClipSampling

DEFAULTS = dict(frames=4, stride=1, start=0, fps=None, spread=False, clips=1, short="repeat")  # noqa: C408


def chosen(seconds=20, begin=math.nan, end=math.nan, **options):
    """A number of frames stands for that many, at 10 a second."""
    seconds = np.arange(seconds + 1) / 10 if isinstance(seconds, int) else np.array(seconds)
    return ClipSampling(**DEFAULTS | options).choose(seconds, begin, end).tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stride": 3, "start": 2}, [[2, 5, 8, 11]]),
        ({"stride": 3, "start": "center"}, [[5, 8, 11, 14]]),
        ({"clips": 3}, [[0, 1, 2, 3], [8, 9, 10, 11], [16, 17, 18, 19]]),
        ({"clips": 2, "start": "center"}, [[4, 5, 6, 7], [12, 13, 14, 15]]),
        ({"fps": 4}, [[0, 2, 5, 7]]),
        ({"fps": 20}, [[0, 0, 1, 1]]),
        ({"fps": 5, "seconds": [0, 0.05, 0.1, 0.5, 0.6, 0.7]}, [[0, 2, 2, 4]]),
        ({"fps": 30, "seconds": [0, 0.033, 0.067, 0.1, 0.133]}, [[0, 1, 2, 3]]),
        ({"spread": True}, [[0, 5, 10, 15]]),
        ({"spread": True, "start": "center"}, [[2, 7, 12, 17]]),
        ({"spread": True, "clips": 2}, [[0, 5, 10, 15], [2, 7, 12, 17]]),
        ({"begin": 0.5, "end": 1.3, "spread": True}, [[5, 7, 9, 11]]),
        ({"begin": 0.55, "end": 0.8}, [[5, 6, 7, 7]]),
        ({"begin": 1.7, "end": 3}, [[17, 18, 19, 19]]),
        ({"seconds": 5, "stride": 2, "start": "random"}, [[0, 2, 4, 4]]),
        ({"seconds": 5, "stride": 2, "short": "loop"}, [[0, 2, 4, 1]]),
        ({"seconds": 5, "fps": 5, "short": "loop"}, [[0, 2, 4, 1]]),
        ({"seconds": 2, "spread": True, "start": "random"}, [[0, 0, 1, 1]]),
        ({"seconds": 1, "start": 7}, [[0, 0, 0, 0]]),
        ({"seconds": 7, "stride": 2, "short": "error"}, [[0, 2, 4, 6]]),
    ],
)
def test_the_frames(options, expected):
    assert chosen(**options) == expected


@pytest.mark.parametrize("spacing", [{"stride": 3}, {"fps": 10 / 3}])
def test_random_starts_are_all_that_fit(spacing):
    torch.manual_seed(0)
    clips = np.array(chosen(start="random", clips=300, **spacing))
    assert set(clips[:, 0]) == set(range(11))
    assert (np.diff(clips) == 3).all()


def test_a_random_spread_takes_any_frame_of_each_part():
    torch.manual_seed(0)
    clips = np.array(chosen(start="random", clips=100, spread=True))
    assert [set(each) for each in clips.T] == [set(range(at, at + 5)) for at in (0, 5, 10, 15)]


@pytest.mark.parametrize(
    "options", [{"stride": 7}, {"start": 17}, {"fps": 1.5}, {"spread": True, "frames": 21}]
)
def test_short_videos_can_be_refused(options):
    with pytest.raises(DecodeError, match="its 20 frames are too few"):
        chosen(short="error", **options)


@pytest.mark.parametrize(("begin", "end"), [(30, 40), (1.9, 30)])
def test_a_segment_past_the_end_is_refused(begin, end):
    with pytest.raises(DecodeError, match="it lasts 2 s, but its segment reaches 30 s"):
        chosen(begin=begin, end=end)


@pytest.mark.parametrize(
    "options",
    [
        *({"frames": 0}, {"frames": 10**9}, {"stride": 1.5}, {"clips": True}, {"start": -1}),
        *({"start": "end"}, {"fps": 0}, {"fps": math.nan}, {"short": "pad"}),
        *({"fps": 5, "stride": 2}, {"spread": True, "start": 3}, {"frames": 1000, "clips": 1000}),
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        chosen(**options)
