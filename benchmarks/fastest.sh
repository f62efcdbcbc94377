#!/usr/bin/env bash
# Ranks feedrate beside the fastest peers on four workloads, and saves what docs/results.md shows.
#
#     benchmarks/fastest.sh PHOTOS CIFAR10 COCO
set -euo pipefail
results=$(dirname "$0")/../docs/results
loaders=feedrate,feedrate-packed,dali,turboloader,ffcv,torch-tv

rank() {
    feedrate bench "${@:2}" --loaders "$loaders" --install --runs 3 --batch-sizes none \
        --json "$results/fastest-$1.json"
}

rank cifar10 "$2" --loaders feedrate-raw,turboloader-raw --run-time 1s
rank coco "$3" --samples 512 --run-time 1s
rank validation "$1" --validation --samples 1536 --run-time 1s
rank random random --run-time 1s
