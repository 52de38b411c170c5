"""Expands paths, folders, globs and URLs into input files, and finds each file's format and fingerprint."""

import glob
import hashlib
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from batchgen.core.errors import BatchgenError, Refused
from batchgen.inputs import image_folders
from batchgen.inputs.urls import is_http, is_url, redacted
from batchgen.outputs.disk import LOCK, describe
from batchgen.outputs.manifest import MANIFEST

if TYPE_CHECKING:
    from batchgen.inputs.http_file import HttpFile

SUFFIXES = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd)$", re.IGNORECASE)
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|dataset_infos?\.json", re.IGNORECASE)

# Stored jobs hold fingerprints that were computed with these values, so they must not change.
_HASHED_WHOLE = 16 << 20
_SAMPLES, _SAMPLE_BYTES = 32, 64 << 10
# The keys under which S3, Google Cloud Storage, Azure and the Hugging Face hub give a file's checksum.
_CHECKSUM_KEYS = ("ETag", "crc32c", "etag", "blob_id")


@dataclass(frozen=True)
class InputFile:
    """One input file. Its fingerprint is a hash of its contents, which identifies it when a job resumes."""

    location: str = field(repr=False)  # a local path or a URL, which may hold a secret
    kind: str  # a value of SUFFIXES, "job" for the folder of an earlier job, or "images"
    size: int = 0
    fingerprint: str = ""
    codec: str | None = None  # "gzip" or "zstd" if the file is compressed
    stamp: str | None = None  # `current_stamp` from just before the fingerprint was taken
    http: "HttpFile | None" = None  # the file itself, or the archive that holds it
    members: tuple[str, ...] = field(default=(), repr=False)  # Any number of image files count as one input.
    image_folder: str | None = None  # replaces `folder`

    @property
    def folder(self) -> str:
        """Where the relative paths of images in this file's rows begin."""
        if self.image_folder or self.kind in ("job", image_folders.KIND):
            return self.image_folder or os.getcwd()
        return self.path if is_url(self.path) else os.path.dirname(os.path.abspath(self.path))

    @cached_property
    def path(self) -> str:
        """The location as it is shown and stored."""
        return redacted(self.location)

    @property
    def is_sampled(self) -> bool:
        """Whether the fingerprint covers only samples of the file."""
        return self.size > _HASHED_WHOLE

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """Open the file as a stream of decompressed bytes."""
        with ExitStack() as stack:
            raw = stack.enter_context(self.http.open()) if self.http else None
            if not is_url(self.location):
                raw = stack.enter_context(pa.OSFile(self.location))
            elif not is_http(self.location):
                # `fs` must stay referenced while the file is open, or an archive's file system closes it.
                fs, inner = _file_system(self.location, raw)
                raw = stack.enter_context(pa.PythonFile(fs.open(inner, "rb"), mode="r"))
            yield pa.CompressedInputStream(raw, self.codec) if self.codec else raw

    def current_stamp(self) -> str | None:
        """Return a value that changes whenever the file is written to, or None if its store has none."""
        if self.http:
            return self.http.etag  # `HttpFile` checks it in every response
        if not is_url(self.location):
            status = os.stat(self.location)
            return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
        fs, inner = _file_system(self.location)
        fs.invalidate_cache(inner)
        details = fs.info(inner)
        return next((str(details[key]) for key in _CHECKSUM_KEYS if details.get(key)), None)


def stem(name: str) -> str:
    """Return an input's name without folders or suffixes: `data/reviews.jsonl.gz` gives `reviews`."""
    fixed = re.split(r"[*?\[]", redacted(name) if is_url(name) else os.path.abspath(name))[0].rstrip("/-_.")
    base = _COMPRESSED.sub("", posixpath.basename(fixed))
    return (
        posixpath.splitext(base)[0] if _suffix(base) in (*SUFFIXES, *image_folders.SUFFIXES) else base
    ) or "input"


@contextmanager
def reading(path: str, error_type: type[BatchgenError] = Refused) -> Iterator[None]:
    """Convert any exception from a file system or a decoder into an `error_type` that names the file."""
    try:
        yield
    except BatchgenError as error:
        raise error_type(redacted(str(error))) from None
    except Exception as error:  # each fsspec back end has exceptions of its own
        raise error_type(f"cannot read {redacted(path)}: {redacted(describe(error))}") from error


def find(names: Sequence[str], outputs: Sequence[str] = (), prefer_images: bool = False) -> list[InputFile]:
    """Return the files that `names` refer to, in the order given and sorted within each folder or glob.

    `outputs` are the folders that this job writes to. A glob never matches them. A folder gives its image
    files if it has no data files, or with `prefer_images` if it has any.
    """
    if not names:
        raise Refused("no input is given")
    paths = []
    for name in names:
        with reading(name):
            paths += _expand(name if is_url(name) else os.path.expanduser(name), outputs, prefer_images)
    is_image = list(map(image_folders.is_image_file, paths))
    if not any(is_image):
        return [inspect(path) for path in paths]
    if not all(is_image):
        image, other = (redacted(paths[is_image.index(each)]) for each in (True, False))
        raise Refused(f"{image} is an image, and {other} is not: name only one kind, as in 'photos/*.jpg'")
    with reading(names[0]):
        fingerprint = image_folders.fingerprint(paths, _CHECKSUM_KEYS)
    return [InputFile(names[0], image_folders.KIND, fingerprint=fingerprint, members=tuple(paths))]


def inspect(location: str) -> InputFile:
    """Return a file's format, size, fingerprint and compression. A folder is taken for a job's output."""
    if os.path.isdir(location) or (is_url(location) and location.endswith("/") and not is_http(location)):
        return InputFile(location, "job")
    file = InputFile(location, "")
    path = file.path
    with reading(path):
        if not is_url(path) and not os.path.isfile(path):
            raise Refused(f"{path} is not a regular file; an input is read more than once, so save it first")
        if url := _http_part(location):
            file = replace(file, http=_http_file(url))
        stamp = file.current_stamp()
        with file.open() as raw:
            size, codec = raw.size(), _by_magic(raw.read(4), _CODECS)
            file = replace(file, size=size, fingerprint=_fingerprint(raw, size), codec=codec, stamp=stamp)
        with file.open() as stream:
            kind = _kind(path, stream.read(64))
    if codec and kind in ("parquet", "arrow"):
        raise Refused(f"{path} is {kind.title()} inside {codec}, which cannot be streamed: decompress it")
    return replace(file, kind=kind)


def _http_file(url: str) -> "HttpFile":
    from batchgen.inputs.http_file import HttpFile  # only now, since it imports requests

    return HttpFile(url)


def _http_part(name: str) -> str | None:
    """Return the name if it is an HTTP URL, or the URL of the archive in `zip://FILE::URL`, or None."""
    if is_http(name):
        return name
    inner, _, outer = name.partition("::")
    return outer if inner.startswith(("zip://", "tar://")) and is_http(outer) else None


def _expand(name: str, outputs: Sequence[str], prefer_images: bool) -> list[str]:
    """Return the paths of the files that one path, folder, glob or URL refers to."""
    if is_http(name):
        return [name]
    url = _http_part(name)
    fs, path = _file_system(name, _http_file(url).open() if url else None)
    fs.invalidate_cache()  # another machine may have added files since this process last looked
    is_pattern = glob.has_magic(path) and not fs.exists(path)
    if is_pattern:
        matches = _visible(path, sorted(fs.glob(path)))
        if matches and not (matches := _outside_jobs(fs, path, matches, outputs)):
            raise Refused(f"{name} matches only what jobs wrote: to read an earlier job, name its folder")
        matches = _outermost(fs, matches)
    else:
        matches = [path] if fs.exists(path) else []
    if not matches:
        raise Refused(f"no file matches {name}" if is_pattern else f"{name} does not exist")
    if not is_pattern and not fs.isdir(path):
        return [name]
    remote = is_url(name)

    def files_in(list_folder: Callable[[str], list[str]]) -> list[str]:
        return [each for match in matches for each in (list_folder(match) if fs.isdir(match) else [match])]

    listers: list[Callable[[str], list[str]]] = [
        lambda folder: _list_folder(fs, folder, remote),
        partial(image_folders.list_images, fs),
    ]
    if not (found := files_in(listers[prefer_images]) or files_in(listers[not prefer_images])):
        raise Refused(f"{name} holds no image, and no file that ends in {', '.join(SUFFIXES)}")
    outer = "".join(name.partition("::")[1:])  # a file in an archive needs the archive's own URL after it
    return [fs.unstrip_protocol(each) + outer if remote else _shortened(each) for each in found]


def _fixed_part(pattern: str) -> str:
    """Return the folder that a glob names before its first wildcard."""
    return posixpath.dirname(re.split(r"[*?\[]", pattern)[0])


def _visible(pattern: str, matches: list[str]) -> list[str]:
    """Drop hidden files, and those in hidden folders such as `.ipynb_checkpoints` unless the glob has one."""
    fixed = len(_fixed_part(pattern))
    if "/." in pattern[fixed:]:
        return [each for each in matches if not posixpath.basename(each).startswith(".")]
    return [each for each in matches if "/." not in f"/{each[fixed:]}"]


def _outermost(fs: Any, matches: list[str]) -> list[str]:
    """Drop the matches that lie in a matched folder, which gives them already. It does not give a job."""
    matched = set(matches)

    def is_given(match: str) -> bool:
        is_inside = any(str(folder) in matched for folder in PurePosixPath(match).parents)
        return is_inside and not fs.exists(f"{match}/{MANIFEST}")

    return [each for each in matches if not is_given(each)]


def _outside_jobs(fs: Any, pattern: str, matches: list[str], outputs: Sequence[str]) -> list[str]:
    """Drop the glob matches that are this job's own output, or that lie inside any job's output.

    A wildcard may match the folder of an earlier job. It only matches files inside one if the part of the
    pattern before the first wildcard already names that folder.
    """
    fixed = _fixed_part(pattern)
    real: Callable[[str], str] = os.path.realpath if "file" in fs.protocol else posixpath.normpath
    own = {real(fs._strip_protocol(each)) for each in outputs}

    def is_own(folder: str) -> bool:
        return real(folder) in own and any(fs.exists(f"{folder}/{name}") for name in (MANIFEST, LOCK))

    @cache
    def is_in_job(folder: str) -> bool:
        return len(folder) > len(fixed) and (
            is_own(folder) or fs.exists(f"{folder}/{MANIFEST}") or is_in_job(posixpath.dirname(folder))
        )

    return [each for each in matches if not (is_own(each) or is_in_job(posixpath.dirname(each)))]


def _list_folder(fs: Any, folder: str, remote: bool, top: bool = True) -> list[str]:
    """Return the data files below a folder. A `save_to_disk` folder gives the files that it lists."""
    entries = {posixpath.basename(each["name"].rstrip("/")): each for each in fs.ls(folder, detail=True)}
    if MANIFEST in entries or LOCK in entries:
        # A job's output is an input only when it is named directly. A nested one may be this job's own.
        return [] if not top else [f"{folder}/" if remote else folder]
    if "dataset_dict.json" in entries:
        splits = json.loads(fs.cat_file(f"{folder}/dataset_dict.json"))["splits"]
        if len(splits) > 1:
            raise Refused(
                f"{folder} has the splits {', '.join(splits)}: name one, as in {folder}/{splits[0]}"
            )
        return _list_folder(fs, f"{folder}/{splits[0]}", remote)
    if "state.json" in entries and "dataset_info.json" in entries:
        state = json.loads(fs.cat_file(f"{folder}/state.json"))
        return [f"{folder}/{each['filename']}" for each in state["_data_files"]]
    found = []
    for name, entry in sorted(entries.items()):
        path = f"{folder}/{name}"
        if name.startswith((".", "_")) or _NOT_DATA.fullmatch(name) or entry["name"].rstrip("/") == folder:
            continue
        if entry["type"] == "directory":
            found += _list_folder(fs, path, remote, top=False)
        elif _suffix(name) in SUFFIXES:
            found.append(path)
    return found


def _file_system(name: str, archive: pa.NativeFile | None = None) -> tuple[Any, str]:
    """Return the fsspec file system for a path or URL, and the path within it.

    `archive` is the open file that the second half of a chained URL names.
    """
    import fsspec

    if archive is not None:
        protocol, _, path = name.partition("::")[0].partition("://")
        return fsspec.filesystem(protocol, fo=archive), path
    if is_url(name):
        fs, path = fsspec.core.url_to_fs(name)
        return fs, path.rstrip("/")
    return fsspec.filesystem("file"), os.path.abspath(name)


def _shortened(path: str) -> str:
    """Return the path relative to the working directory, if it lies inside it."""
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path


def _suffix(path: str) -> str:
    if is_url(path):  # the name comes before a chained URL or a query
        path = re.split(r"::|\?", path)[0]
    return posixpath.splitext(_COMPRESSED.sub("", path))[1].lower()


def _by_magic(head: bytes, names: dict[bytes, str]) -> str | None:
    return next((name for magic, name in names.items() if head.startswith(magic)), None)


def _kind(path: str, head: bytes) -> str:
    """Return a file's format, from its first bytes or else from its suffix."""
    if kind := _by_magic(head, _MAGIC):
        return kind
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise Refused(f"{path} is a workbook or a zip archive: save its table as CSV")
    if head.startswith(b"version https://git-lfs"):
        raise Refused(f"{path} is a Git LFS pointer, not the data: run `git lfs pull`")
    if is_url(path) and head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise Refused(f"{path} is a web page, not the data: use the address of the raw file")
    if kind := SUFFIXES.get(_suffix(path)):
        return kind
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        return "jsonl"
    raise Refused(f"cannot tell what kind of file {path} is: end its name in one of {', '.join(SUFFIXES)}")


def _fingerprint(raw: pa.NativeFile, size: int) -> str:
    """Hash all of a small file, or evenly spaced samples of a large one that include both of its ends."""
    if size <= _HASHED_WHOLE:
        starts = list(range(0, size, _SAMPLE_BYTES))
    else:
        starts = [(size - _SAMPLE_BYTES) * index // (_SAMPLES - 1) for index in range(_SAMPLES)]
    digest = hashlib.sha256()
    for start in starts:
        raw.seek(start)
        digest.update(raw.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]
