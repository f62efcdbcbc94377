#!/usr/bin/env bash
# Ranks the paper's libraries on three datasets, and saves the results that docs/results.md shows.
#
#     benchmarks/rankings.sh CIFAR10 COCO
set -euo pipefail
results=$(dirname "$0")/../docs/results
mkdir -p "$results"

rank() {
    feedrate bench "${@:2}" --install --runs 3 \
        --loaders torch,torch-tv,torchdata,webdataset,ffcv,deeplake,hub,squirrel \
        --json "$results/$1.json" --html "$results/$1.html"
}

rank random random
short=(--run-time 1s --batch-sizes none)
rank cifar10 "$1" "${short[@]}" --samples 5120
rank coco "$2" "${short[@]}" --samples 512
