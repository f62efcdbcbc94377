"""Recordings. A value is the file's bytes and its path."""

from feedrate.media.mediums.base import Medium

MEDIUM = Medium("audio", (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aiff", ".sph"))
