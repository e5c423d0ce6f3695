"""Checks that the installed jaxlib lays out XLA's FFI structs as the native loop expects.

XLA promises to move fields only in a major version of its FFI. Yet 0.2 removed a field and 0.3
inserted one, in structs that the loop does not use. So the minor version proves nothing, and this
module computes the offsets of the fields from the C header that jaxlib ships.
"""

import functools
import re
from pathlib import Path

import jax

# The offset in bytes of each field that the loop uses. The prefix `XLA_FFI_` is left out.
OFFSETS = {
    "CallFrame.extension_start": 8,
    "CallFrame.api": 16,
    "CallFrame.ctx": 24,
    "CallFrame.args.args": 72,
    "CallFrame.rets.rets": 112,
    "Buffer.data": 24,
    "Metadata_Extension.extension_base.type": 8,
    "Metadata_Extension.metadata": 24,
    "Metadata.api_version.major_version": 24,
    "Metadata.api_version.minor_version": 28,
    "Metadata.traits": 32,
    "Api.Error_Destroy": 64,
    "Api.ThreadPool_Schedule": 136,
    "Api.ThreadPool_NumThreads": 144,
    "Error_Destroy_Args.error": 16,
    "ThreadPool_Schedule_Args.ctx": 16,
    "ThreadPool_Schedule_Args.task": 24,
    "ThreadPool_Schedule_Args.data": 32,
    "ThreadPool_NumThreads_Args.ctx": 16,
    "ThreadPool_NumThreads_Args.num_threads": 24,
}
# The type of extension by which XLA asks a handler for its version.
METADATA_QUERY = 1
_MAJOR_VERSION = 0
_SIZES = {"size_t": 8, "int64_t": 8, "uint64_t": 8, "int": 4, "int32_t": 4, "uint32_t": 4}


@functools.cache
def installed() -> str:
    """The text of this jaxlib's header; empty if it has none."""
    path = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    return path.read_text("utf-8") if path.exists() else ""


def version(text: str) -> tuple[int, ...]:
    """The major and minor version of the FFI that a header describes."""
    return tuple(map(int, re.findall(r"^#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text, re.M)))


@functools.cache
def mismatch(text: str) -> str | None:
    """Why the native loop cannot run on a jaxlib with this header; None if it can."""
    numbers = version(text)
    if len(numbers) != 2:
        return "this jaxlib has no xla/ffi/api/c_api.h that gives the version of XLA's FFI"
    if numbers[0] != _MAJOR_VERSION:
        return f"this jaxlib has a new major version of XLA's FFI, {numbers[0]}.{numbers[1]}"
    found = _offsets(text)
    changed = [field for field, offset in OFFSETS.items() if found.get(field) != offset]
    if not re.search(rf"\bXLA_FFI_Extension_Metadata = {METADATA_QUERY}\b", text):
        changed.append("Extension_Metadata")
    return f"this jaxlib has changed XLA_FFI_{changed[0]} in XLA's FFI" if changed else None


def _offsets(text: str) -> dict[str, int]:
    """The offset of each struct's fields on a 64-bit machine, up to the first of unknown size."""
    text = re.sub(r"//.*|/\*[\s\S]*?\*/", "", text)
    text = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"void* \1", text).replace("XLA_FFI_", "")
    four_byte_types = re.findall(r"typedef (?:enum \{[^}]*\}|uint32_t) (\w+);", text)
    sizes, offsets = _SIZES | dict.fromkeys(four_byte_types, 4), dict[str, int]()
    for struct, fields in re.findall(r"struct (\w+) \{([^}]*)\}", text):
        end = 0
        for field in fields.split(";")[:-1]:
            match = re.fullmatch(r"\s*(?:const |struct )*(\w+)(\**) (\w+)", field)
            if not match or not (size := 8 if match[2] else sizes.get(match[1])):
                break
            kind, is_pointer, name = match.groups()
            start = end + -end % min(size, 8)
            offsets[f"{struct}.{name}"], end = start, start + size
            # A struct that is held by value brings its own fields along.
            for inner, offset in [] if is_pointer else list(offsets.items()):
                if inner.startswith(f"{kind}."):
                    offsets[f"{struct}.{name}{inner.removeprefix(kind)}"] = start + offset
        else:
            # Record its size only if it starts with 8 bytes, since then its alignment is sure.
            if fields.split()[:1] in (["size_t"], ["int64_t"]):
                sizes[struct] = end + -end % 8
    return offsets
