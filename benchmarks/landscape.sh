#!/usr/bin/env bash
# Runs every loader in every scenario, and saves what docs/results.md shows. Each part resumes.
#
#     benchmarks/landscape.sh PHOTOS [photos|scenarios|paper]...
set -euo pipefail
results=$(dirname "$0")/../docs/results
photos=$1
shift

ours_and_the_papers=feedrate,torch,torchdata,webdataset,ffcv,squirrel,hub,deeplake
decoding=$ours_and_the_papers,feedrate-packed,torch-tv,dali,turboloader,litdata,mosaic,datasets,spdl,grain,ray

for name in ${@:-photos scenarios paper}; do
    case $name in
    photos) options=("$photos" --samples 2048 --runs 3 --remote) ;;
    scenarios)
        options=(--loaders "$decoding" --samples 2560 --batch-size 32 --runs 3)
        options+=(--where label=0,13 --ranks 2 --shuffle --features)
        ;;
    paper) options=(--loaders "$ours_and_the_papers" --preset paper --samples 2560 --size 64 --runs 1) ;;
    esac
    feedrate bench "${options[@]}" --batch-sizes none --run-time 1s --install \
        --json "$results/landscape-$name.json"
done
