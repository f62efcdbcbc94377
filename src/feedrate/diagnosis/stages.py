"""Tells from a call stack which stage of loading it is in.

Known libraries speak for themselves. In the user's own code, the names of a function and of those
that its line calls are taken as hints.
"""

import functools
import linecache
import os
import re
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from feedrate.diagnosis.result import Stage
from feedrate.measure.call_site import is_users_code, module_of
from feedrate.system.stacks import locals_of

_ROLES = {
    "stack": r"feedrate\.loader\.transport\.(collate|buffers)\b|torch\..*:collate_tensor_fn",
    "collate": r"torch\.utils\.data\._utils\.collate\b|feedrate\.loader\.fetch\.fetcher:_collate",
    "resample": r"(soxr|resampy|samplerate|julius\.resample|lhotse\.augmentation\.resample)\b|"
    r"(torchaudio|librosa|scipy\.signal)\b.*:(resample|Resample\.)",
    "features": r"librosa\.(feature|core\.spectrum)|torch\.functional:stft|"
    r"torchaudio\.(compliance|.*:(Mel|[ML]FCC|[Ss]pectrogram|[Aa]mplitude))|"
    r"transformers\.(audio_utils:(?!load)|models\.\w+\.feature_extraction_)|"
    r"scipy\.signal\._(spectral_py|short_time_fft)|whisper\.audio:log_mel|"
    r"(lhotse\.features\.(kaldi|fbank|mfcc|whisper)|kaldifeat|nnAudio|python_speech_features)",
    "decode": r"PIL\.(ImageFile|\w+Plugin)\b|PIL\.Image:open|torchvision\.io|"
    r"feedrate\.media\.image\.(decoding|pillow|jpeg)|"
    r"feedrate\.media\.(audio|video\.(?!clips))|"
    r"scipy\.io|torchaudio(\._backend|\._torchcodec|\.io|:load)|librosa\.core\.audio:.*load|"
    r"(lhotse\.audio|spdl\.io|audioread|pydub|datasets\.features\.(audio|video))\b|"
    r"(soundfile|wave|json|pickle|gzip|bz2|lzma|imageio|av|decord|torchcodec|tifffile|pydicom|"
    r"nibabel|csv|xml|yaml|msgpack|simplejpeg|turbojpeg|zstandard)\b",
    "read": r"feedrate\.(storage|catalog|datasets\.reading|loader\.fetch\.gather)|"
    r"torch\.serialization|"
    r"torch\.utils\.data\.dataset:<genexpr>|numpy\.(lib\._?(npyio|format)|_?core\.memmap)|"
    r"(socket|ssl|http|urllib3?|requests|httpx|boto3|botocore|fsspec|s3fs|gcsfs|h5py|lmdb|sqlite3|"
    r"zarr|pathlib|tarfile|pyarrow)\b",
    "tokenize": r"(tokenizers|tiktoken|sentencepiece|sacremoses|nltk\.tokenize)\b|"
    r"transformers\.(models\.\w+\.)?tokenization_",
    # A kernel is called through `jit`, and belongs to its caller's stage.
    "transform": r"feedrate\.media(?!\.jit)|torch(vision|audio)\.transforms|(albumentations|kornia|"
    r"audiomentations|monai\.transforms|timm\.data|transformers)\b",
    "numeric": r"(numpy|scipy|skimage|librosa|cv2|PIL|torchaudio|torch(?!\.utils\.data))\b",
}
_HINTS: dict[Stage, str] = {
    "decode": r"decod|imread|imdecod|loads\b|decompress|pars[ei]|unpickl|deseriali|inflat|demux|"
    r"reformat|to (ndarray|rgb)\b",
    "resample": r"resampl",
    "features": r"stft|spectr(um|ogram)|(log ?)?mel\b|melspec|fbank|filter ?bank|mfcc",
    "transform": r"transform|aug|preprocess|resiz|crop|flip|normali|i?r?fft|spectro|"
    r"jitter|blur|rotat|warp|tfms?\b",
    "read": r"p?read|open|seek|fetch|download|recv|urlopen|load\b|loader|query|execute",
}
_OF_SIGNALS: tuple[Stage, ...] = ("resample", "features")
_WRAPPERS = re.compile(
    r"Compose|Sequential|Lambda|RandomApply|RandomChoice|RandomOrder|OneOf|SomeOf|StandardTransform"
)
# A tokenizer that is written in Rust or C++ has no frame, so it is told by the call.
_TOKENIZING = re.compile(
    r"tokeni[sz]\w*(\.(batch_)?encode\w*)?\(|\b(tok|enc|encoding|sp|spm|bpe)(\.encode\w*)?\(", re.I
)
_ENCODING = re.compile(r"__call__|.*(encode|tokenize|chat_template).*", re.I)  # Not `pad`.
_FUSABLE = re.compile(
    r"torchvision\.transforms|timm\.data\.\w*(transforms|augment)|lightly\.transforms"
)
_NUMERIC_CALL = re.compile(r"\b(np|numpy|torch|cv2|scipy|F)\.| @ ")


class Site(NamedTuple):
    stage: Stage
    part: str
    """The transform, or the library."""
    line: str
    """The innermost line of the user's own code."""
    is_fusable: bool = False
    """Whether it is Pillow's decoding of a JPEG, or a step of a library that `fuse` knows."""


def site_of(frames: Sequence[FrameType], *, waiting: bool, in_worker: bool) -> Site:
    """Assign a stack, whose outermost frame comes first, to a stage, a part and a line."""
    stage: Stage | None = None
    part, line, own_frame = "", "", None
    for frame in frames:
        code, module = frame.f_code, module_of(frame)
        role, text = _role(code, module), _text(code.co_filename, frame.f_lineno)
        if role == "user":
            own_frame = frame
            line = f"{os.path.basename(code.co_filename)}:{frame.f_lineno}  {text[:80]}".strip()
        if stage == "tokenize":
            continue
        if (role == "tokenize" and _ENCODING.fullmatch(code.co_name)) or (
            role == "user" and _tokenizes(code, text)
        ):
            stage, part = "tokenize", ""
        elif role in _OF_SIGNALS:  # A collate function may do these too.
            stage, part = role, part if role == stage and part else module.split(".")[0]
        elif role == "stack":
            # In a worker, stacking is the copy into shared memory.
            stage, part = "transfer" if in_worker else "collate", ""
        elif stage in ("collate", "transfer"):
            continue
        elif role == "collate" or (module.startswith("torch.") and "collate_fn(" in text):
            stage, part = "collate", ""
        elif role in ("decode", "read"):
            stage, part = "read" if waiting or role == "read" else "decode", module.split(".")[0]
        elif (stage in _OF_SIGNALS and role != "user") or (stage == "transform" and part):
            continue
        elif role == "transform" or (role == "numeric" and stage in (None, "transform")):
            stage, part = "transform", _step_name(frame, module)
        elif role == "user":
            name = _step_name(frame, module)
            own = _hint(name, waiting)
            hint = _hint(_calls(text), waiting) or own
            if (own or stage) == "transform" and hint not in _OF_SIGNALS:
                stage, part = "transform", name
            elif hint:
                stage, part = hint, ""
    if stage is None:
        stage = "read" if waiting else _computing(own_frame) if own_frame else "other"
    part = part or ("fused steps" if _is_fused(frames, stage) else "")
    return Site(stage, part, line, _is_fusable(frames, stage))


def first_argument(frame: FrameType, place: int = 0) -> Any:
    names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    return locals_of(frame).get(names[place]) if place < len(names) else None


@functools.lru_cache(4096)
def _role(code: CodeType, module: str) -> str | None:
    if is_users_code(code.co_filename, module):
        return "user"
    names = f"{module}:{code.co_name}", f"{module}:{code.co_qualname}"
    found = (role for role, pattern in _ROLES.items() if any(re.match(pattern, n) for n in names))
    return next(found, None)


@functools.lru_cache(4096)
def _text(file: str, number: int | None) -> str:
    return linecache.getline(file, number or 0).strip()


@functools.lru_cache(4096)
def _calls(text: str) -> str:
    return " ".join(re.findall(r"(\w+)\(", text))


@functools.lru_cache(4096)
def _hint(names: str, waiting: bool) -> Stage | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]", " ", names).lower()
    found = [stage for stage, pattern in _HINTS.items() if re.search(rf"\b({pattern})", words)]
    return found[-1 if waiting else 0] if found else None


def _step_name(frame: FrameType, module: str) -> str:
    """Name the transform that a frame runs. A wrapper such as Compose gets no name."""
    name = frame.f_code.co_name
    if name in ("__call__", "forward", "_call_impl", "_wrapped_call_impl"):
        step, defined_in = first_argument(frame), frame.f_code.co_qualname.removesuffix(f".{name}")
        name = defined_in if step is None else type(step).__name__
    elif name.startswith(("__", "<")) and name != "<lambda>":
        return ""
    return "" if _WRAPPERS.fullmatch(name) or module.startswith("feedrate.") else name.strip("<>")


def _computing(frame: FrameType) -> Stage:
    """A line computes if it calls a numerical library, or works on an array."""
    text, local = _text(frame.f_code.co_filename, frame.f_lineno), locals_of(frame)
    kinds = (type(local.get(name)) for name in re.findall(r"\w+", text))
    if not (_NUMERIC_CALL.search(text) or any(hasattr(kind, "__array__") for kind in kinds)):
        return "other"
    return "features" if _hint(text, False) == "features" else "transform"


@functools.lru_cache(4096)
def _tokenizes(code: CodeType, text: str) -> bool:
    return bool(_TOKENIZING.search(text) or re.search(r"tokeni[sz]e", code.co_name))


def _is_fusable(frames: Sequence[FrameType], stage: Stage) -> bool:
    modules = list(map(module_of, frames))
    if stage not in ("decode", "transform") or any(m.startswith("feedrate.media") for m in modules):
        return False
    for frame, module in zip(reversed(frames), reversed(modules), strict=True):
        if stage == "decode" and module in ("PIL.ImageFile", "PIL.JpegImagePlugin"):
            return type(first_argument(frame)).__name__ == "JpegImageFile"
        if _FUSABLE.match(module) or _role(frame.f_code, module) == "user":
            return stage == "transform" and bool(_FUSABLE.match(module))
    return False


def _is_fused(frames: Sequence[FrameType], stage: Stage) -> bool:
    return stage == "transform" and "feedrate.media" in str(frames[-1].f_globals.get("__name__"))
