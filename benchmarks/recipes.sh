#!/usr/bin/env bash
# Ranks feedrate beside the fastest peers on each published recipe, and saves what docs/results.md shows.
#
#     benchmarks/recipes.sh PHOTOS [RECIPE...]
#
# Two of the recipes need timm. TurboLoader and FFCV run where they could be the best peer.
set -euo pipefail
results=$(dirname "$0")/../docs/results
photos=${1:?give a folder of photos}
recipes=("${@:2}")
((${#recipes[@]})) || recipes=(deit timm timm-eval simclr dino segmentation)

for recipe in "${recipes[@]}"; do
    loaders=feedrate,feedrate-packed,albumentations,dali,torch-tv
    samples=1024 batch=32
    case $recipe in
        timm-eval) loaders+=,turboloader,ffcv ;;
        simclr | dino) samples=512 batch=16 ;;
    esac
    feedrate bench "$photos" --recipe "$recipe" --loaders "$loaders" --install \
        --samples "$samples" --batch-size "$batch" --batch-sizes none --runs 3 --run-time 1s \
        --json "$results/recipe-$recipe.json"
done
