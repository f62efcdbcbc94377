#!/usr/bin/env bash
# Ranks loaders on video and on speech, and saves what docs/results.md shows.
#
#     benchmarks/video_speech.sh video|reencoded VIDEOS [OPTION...]
#     benchmarks/video_speech.sh speech RECORDINGS [OPTION...]
#
# Each takes a folder with a few real files, and makes a set from them in $SETS, or in a temporary
# folder. Video needs `ffmpeg`. `reencoded` ranks all loaders on the files of a lossy pack. Options
# go to `feedrate bench`.
set -euo pipefail
here=$(dirname "$0")
own=$here/video_speech_peers.py
[ $# -ge 2 ] || { sed -n '4,5s/^# *//p' "$0" >&2 && exit 2; }
if [ -z "${SETS:-}" ]; then
    SETS=$(mktemp -d)
    trap 'rm -r "$SETS"' EXIT
fi

rank() {
    feedrate bench --install --batch-sizes none --runs 3 --json "$here/../docs/results/$1.json" "${@:2}"
}

# Five seconds of each video that is not tiny, at 360 lines and with x264's defaults. Clips then
# cost about the same, so that short runs are steady. Copies keep any loader from caching a file.
make_videos() {
    [ ! -d "$SETS/videos" ] || return 0
    mkdir -p "$SETS/distinct" "$SETS/videos"
    for file in "$1"/*; do
        height=$(ffprobe -v error -select_streams v:0 -show_entries stream=height -of default=nw=1:nk=1 "$file")
        [ "$height" -ge 256 ] || continue
        name=$(basename "${file%.*}")
        ffmpeg -v error -stream_loop -1 -i "$file" -an -frames:v 150 -vf scale=-2:360 -pix_fmt yuv420p \
            -c:v libx264 "$SETS/distinct/$name.mp4"
        for copy in $(seq 12); do cp "$SETS/distinct/$name.mp4" "$SETS/videos/$name-$copy.mp4"; done
    done
}

decoders=$own:Torch,$own:TorchCodec,$own:Decord,$own:SPDL
case $1 in
    video)
        make_videos "$2"
        rank video "$SETS/videos" --samples 60 --batch-size 2 --run-time 1.5s \
            --loaders "feedrate,feedrate-lossy,${PEERS:-$decoders}" "${@:3}"
        ;;
    reencoded)
        make_videos "$2"
        [ -d "$SETS/reencoded" ] || feedrate pack "$SETS/distinct" "$SETS/reencoded" --reencode
        rank video-reencoded "$SETS/reencoded" --samples 192 --batch-size 2 \
            --loaders "feedrate,${PEERS:-$decoders}" "${@:3}"
        ;;
    speech)
        cut='import pathlib, sys, speech; speech.write_utterances(sys.argv[1], pathlib.Path(sys.argv[2]))'
        [ -d "$SETS/speech" ] || PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} python -c "$cut" "$2" "$SETS/speech"
        peers=$own:Torch,$own:Lhotse,$own:Datasets,$own:WebDataset
        rank speech "$SETS/speech" --samples 1500 --batch-size 16 \
            --loaders "feedrate,feedrate-pcm,${PEERS:-$peers}" "${@:3}"
        ;;
    *) sed -n '4,5s/^# *//p' "$0" >&2 && exit 2 ;;
esac
