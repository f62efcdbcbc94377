"""Videos to clips. A file is demuxed once, into a frame index that says where its packets lie.

`index` is that table, and `indexing` makes it. `sampling` chooses a clip's frames, `decoding` feeds
just their packets to a decoder, `frames` converts just the crop to RGB, and `clips` runs one draw
of the transform on all of them. No decoder outlives its clip or has a thread, so a fork is safe.
"""
