"""Finding the files of a model, on disk or on the Hugging Face Hub, without parsing it."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path, PurePosixPath

from tensorkiln.errors import ModelError, UnsupportedError

# How protobuf writes the key and the length of an ONNX external-data entry called "location".
_LOCATION = b"\x0a\x08location\x12"
_LONGEST_ENTRY = 2**14 + len(_LOCATION) + 2
_CHUNK = 2**20

SUFFIXES = (".onnx", ".tflite")


def local_path(source: str | os.PathLike[str]) -> Path:
    text = os.fsdecode(source)
    if text.startswith("hf://"):
        return _download(text)
    if re.match(r"[a-z][a-z0-9+]+://", text):
        raise ModelError(f"{text}: give a local file, or hf://owner/repo/file; download it first")
    path = Path(os.path.expanduser(text))
    if os.path.isdir(path):
        inside = ", ".join(
            sorted(str(file) for end in SUFFIXES for file in path.glob(f"*{end}"))[:5]
        )
        raise ModelError(f"{text} is a folder: name a model file{inside and f', such as {inside}'}")
    try:
        path.open("rb").close()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise ModelError(f"cannot read the model {text}: {reason.lower()}") from None
    return path


def is_tflite(path: Path) -> bool:
    """By its name, or else by the format's identifier. A pipe is not looked into."""
    if path.suffix.lower() == ".tflite":
        return True
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(8)[4:] == b"TFL3"


def external_locations(path: Path) -> list[str]:
    """The relative names of the files that hold an ONNX model's weights, and perhaps others."""
    found: set[str] = set()
    with open(path, "rb") as file:
        data = b""
        while chunk := file.read(_CHUNK):
            data = data[-_LONGEST_ENTRY:] + chunk
            at = data.find(_LOCATION)
            while at >= 0:
                found.add(_string_at(data, at + len(_LOCATION)))
                at = data.find(_LOCATION, at + 1)
    return sorted(name for name in found if name and "\0" not in name)


def _string_at(data: bytes, at: int) -> str:
    """Empty if the string does not end within `data`."""
    low, high = data[at : at + 2].ljust(2, b"\x7f")
    size, at = (low, at + 1) if low < 128 else (low - 128 + high * 128, at + 2)
    return data[at : at + size].decode(errors="replace") if at + size <= len(data) else ""


def _download(url: str) -> Path:
    match = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", url)
    if not match:
        raise ModelError(f"{url}: name one file, as in hf://owner/repo/onnx/model.onnx")
    repository, revision, name = match.groups()
    try:
        import huggingface_hub as hub
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise UnsupportedError(
            f"{url}: hf:// sources need the `hub` extra: pip install huggingface_hub"
        ) from None
    try:
        path = Path(hub.hf_hub_download(repository, name, revision=revision))
        for location in map(PurePosixPath, external_locations(path)):
            if location.is_absolute() or ".." in location.parts:
                continue
            beside = str(PurePosixPath(name).parent / location)
            # The reader names a file that is both missing and needed.
            with contextlib.suppress(EntryNotFoundError):
                hub.hf_hub_download(repository, beside, revision=revision)
    except Exception as error:  # The client lets its HTTP library's own errors through.
        reason = " ".join(str(error).split())
        raise ModelError(f"cannot download {url}: {reason}") from error
    return path
