"""Whole utterances in padded batches of like length, as a speech recogniser is trained on."""

from feedrate.bench.workloads.speech.workload import SpeechWorkload

__all__ = ["SpeechWorkload"]
