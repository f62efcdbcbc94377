"""Finds out why that script's loader is slow, and rebuilds it at its best settings.

DATA=~/data/flowers python examples/tune_in_python.py
"""

from stock_training import make_loader

import feedrate

if __name__ == "__main__":
    loader = make_loader()
    print(feedrate.diagnose(loader, step="5ms", budget=5))
    best = feedrate.tune(loader, step="5ms", budget=10)
    print(best)
    print(sum(len(labels) for _, labels in best.loader()), "samples in an epoch")
