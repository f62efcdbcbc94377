#!/usr/bin/env bash
# Ranks feedrate beside the fastest peers on each published recipe, and saves what docs/results.md shows.
#
#     benchmarks/recipes.sh PHOTOS [RECIPE...]
#
# Two of the recipes need timm.
# PEERS names other peers, as in PEERS=albumentations,ffcv.
# SUFFIX ends the results' names, as in SUFFIX=-420 for photos with 4:2:0 chroma.
set -euo pipefail
here=$(dirname "$0")
photos=${1:?give a folder of photos}
recipes=("${@:2}")
((${#recipes[@]})) || recipes=(deit timm timm-eval simclr dino segmentation)

for recipe in "${recipes[@]}"; do
    peers=$here/recipes_peers.py:Dali,$here/recipes_peers.py:TorchTV samples=768 batch=16
    case $recipe in
        timm-eval | segmentation) peers=dali,torch-tv ;;
        simclr | dino) samples=384 batch=8 ;;
    esac
    loaders=feedrate,feedrate-packed,${PEERS:-albumentations,$peers}
    feedrate bench "$photos" --recipe "$recipe" --loaders "$loaders" --install \
        --samples "$samples" --batch-size "$batch" --batch-sizes none --runs 3 --run-time 1s \
        --json "$here/../docs/results/recipe-$recipe${SUFFIX:-}.json"
done
