"""Adapters as a user would write them: sound ones, and ones that go wrong."""

import os
import random
import time
from pathlib import Path

import feedrate


class Plain(feedrate.Adapter):
    def order(self, count):
        return random.sample(range(count), count)

    def build(self, data, folder, pause=0.0):
        order = self.order(len(data))
        for start in range(0, len(order), data.batch_size):
            time.sleep(pause)
            indices = order[start : start + data.batch_size]
            yield data.collate(
                [data.transform(data.decode(data.read(i)), data.target(i)) for i in indices]
            )


class Tunable(Plain):
    def space(self, data):
        return {"pause": [0.1, 0.0]}

    def convert(self, data, folder):
        (folder / "copy").write_bytes(b"".join(map(data.read, range(len(data)))))
        with Path(os.environ["CONVERSIONS"]).open("a") as log:
            log.write(f"{len(data)}\n")


class Unshuffled(Plain):
    def order(self, count):
        return range(count)


class Crashing(Plain):
    def order(self, count):
        os.abort()


class Hanging(Plain):
    def order(self, count):
        time.sleep(600)


class NoPhotos(Plain):
    def unsupported(self, data):
        return "it reads only audio"


class NeedsPackage(Plain):
    requires = (os.environ.get("REQUIREMENT", "a-package-that-is-not-installed"),)

    def order(self, count):
        import tiny_peer

        return tiny_peer.shuffled(count)


def batches_of(data, order):
    for start in range(0, len(order), data.batch_size):
        yield data.collate([sample_of(data, i) for i in order[start : start + data.batch_size]])


def sample_of(data, index):
    return data.transform(data.decode(data.read(index)), data.target(index))


class Resuming:
    def __init__(self, data):
        self.data, self.sampler, self.epoch, self.given = data, data.sampler(), 0, 0

    def __iter__(self):
        self.sampler.set_epoch(self.epoch)
        for batch in batches_of(self.data, list(self.sampler)[self.given :]):
            self.given += len(batch[0])
            yield batch
        self.epoch, self.given = self.epoch + 1, 0

    def state_dict(self):
        return self.epoch, self.given

    def load_state_dict(self, state):
        self.epoch, self.given = state


class Sharing(feedrate.Adapter):
    filters = splits_ranks = True

    def build(self, data, folder):
        return Resuming(data)


class FalseClaims(Plain):
    filters = splits_ranks = True


class Uneven(Plain):
    """The first rank has a batch more."""

    splits_ranks = True

    def build(self, data, folder):
        if data.ranks == 1:
            return super().build(data, folder)
        cut = len(data) // 2 + data.batch_size // 2
        own = range(cut, len(data)) if data.rank else range(cut)
        return batches_of(data, random.sample(own, len(own)))


class Evened(Uneven):
    def build(self, data, folder):
        return iter(data.in_step(super().build(data, folder)))


class DyingRank(Sharing):
    def build(self, data, folder):
        if data.rank:
            raise ValueError("no data here")
        return super().build(data, folder)


class StuckRank(Sharing):
    def build(self, data, folder):
        if data.rank:
            Path(os.environ["STUCK"]).touch()
            time.sleep(600)
        return super().build(data, folder)


class PoorLoader:
    """It shuffles only near neighbours, passes over bad files, and forgets its place."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        order = sorted(range(len(self.data)), key=lambda i: i + 40 * random.random())
        return batches_of(self.data, [i for i in order if len(self.data.read(i)) > 100])

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Buffered(feedrate.Adapter):
    def unsupported(self, data):
        return "it has no boxes" if data.task == "detection" else None

    def build(self, data, folder):
        return PoorLoader(data)
