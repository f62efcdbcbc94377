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
