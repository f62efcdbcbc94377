#!/usr/bin/env bash
# Times epochs from S3 against the same from the disk, and saves what docs/results.md shows.
#
#     benchmarks/remote.sh PHOTOS [pack|files|peers]...
set -euo pipefail
results=$(dirname "$0")/../docs/results
photos=$1
shift

for name in ${@:-pack files peers}; do
    # Our own loader's epochs last over 20 s. The step is twice the best local batch time.
    case $name in
    pack) options="--loaders feedrate-packed --samples 26000 --latency 30ms,100ms --epochs 1" ;;
    files) options="--loaders feedrate --samples 19500 --latency 30ms,100ms --epochs 1" ;;
    peers)
        options="--loaders feedrate,feedrate-packed,dali,turboloader,datasets"
        options+=" --samples 28000 --run-time 1s --runs 5 --remote --epochs 1 --install"
        ;;
    esac
    feedrate bench "$photos" $options --batch-sizes none --json "$results/remote-$name.json"
done
