"""Videos. A value is the file's bytes and its path."""

from feedrate.media.mediums.base import Medium

MEDIUM = Medium("video", (".mp4", ".mkv", ".webm", ".avi", ".mov"))
