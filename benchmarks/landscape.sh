#!/usr/bin/env bash
# Ranks every loader from the disk and from S3, and saves what docs/landscape.md shows. It resumes.
#
#     benchmarks/landscape.sh PHOTOS
set -euo pipefail
results=$(dirname "$0")/../docs/results

feedrate bench "$1" --samples 2048 --runs 3 --remote --batch-sizes none --run-time 1s --install \
    --json "$results/landscape-photos.json"
