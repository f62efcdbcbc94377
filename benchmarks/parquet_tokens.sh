#!/usr/bin/env bash
# Ranks loaders on photos in Parquet and on tokens, and saves what docs/results.md shows.
#
#     benchmarks/parquet_tokens.sh parquet PHOTOS [OPTION...]
#     benchmarks/parquet_tokens.sh tokens [OPTION...]
#
# The first needs `datasets`, to write the file. Options go to `feedrate bench`, as in --shuffle.
set -euo pipefail
here=$(dirname "$0")
own=$here/parquet_tokens_peers.py

rank() {
    feedrate bench --install --batch-sizes none --runs 3 --json "$here/../docs/results/$1.json" "${@:2}"
}

case ${1:-} in
    parquet)
        scratch=$(mktemp -d)
        trap 'rm -r "$scratch"' EXIT
        python "$here/photos_to_parquet.py" "${2:?give a folder of photos}" "$scratch/photos.parquet"
        peers=$own:Datasets,$own:DatasetsTV,$own:DatasetsStreaming,litdata-parquet,mosaic,grain,lance,ray
        rank parquet "$scratch/photos.parquet" --samples 1024 --batch-size 32 --run-time 1s \
            --loaders "feedrate,$own:FeedrateOnFiles,${PEERS:-$peers}" "${@:3}"
        ;;
    tokens)
        peers=memmap,torch,datasets,datasets-streaming,litdata,mosaic,grain,lance,ray
        rank tokens tokens --run-time 0.5s --loaders "feedrate,feedrate-labels,${PEERS:-$peers}" "${@:2}"
        ;;
    *) sed -n '4,5s/^# *//p' "$0" >&2 && exit 2 ;;
esac
