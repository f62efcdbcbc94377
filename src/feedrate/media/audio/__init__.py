"""Recordings to float32 samples.

`decoding` opens a file with the decoder that suits it: `wav`, `flac`, `sndfile` or `ffmpeg`.
`waveform` reads a segment from that, at any rate. A decoder lives for one read, so none is ever
forked or pickled. Only `wav` works without the extra `audio`.
"""
