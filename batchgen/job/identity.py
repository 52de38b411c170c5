"""Decides whether a command is the same job as the one stored in its output folder.

A job's identity is the contents of its input, the contents of its model, and the options that change results.
The manifest holds those options twice. `given` is the request as the user made it, and can be compared
without a model. `settings` has every default filled in, and is compared when the requests differ.
"""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from batchgen.core.errors import Refused
from batchgen.core.option_parsing import declared, default_of, flag
from batchgen.core.options import GROUPS, EngineOptions, Options
from batchgen.engine.protocol import EngineFactory, ModelInfo
from batchgen.inputs.changes import is_unchanged
from batchgen.inputs.files import InputFile
from batchgen.job.formatting import format_value
from batchgen.outputs.manifest import Manifest

_MAY_CHANGE_ON_RETRY = ("truncate", "max_length")
# The model's fingerprint is compared in place of these, so a model may be moved or renamed.
_MODEL_NAMES = ("model", "revision")
_STAMP_KEY = "model_stamp"
_ADVICE = "choose another --output, or pass --overwrite to start again"


def _as_stored(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that change results, in the form that they have after a round trip through JSON."""
    names = [
        name for group in GROUPS for name, (_, about) in declared(group).items() if about.changes_results
    ]
    chosen = {name: options[name] for name in names if name in options}
    chosen |= {name: sorted(set(chosen[name])) for name in ("keep", "drop") if name in chosen}
    return dict(json.loads(json.dumps(chosen, default=str)))


def _defaults() -> dict[str, Any]:
    return _as_stored({name: default_of(group, name) for group in GROUPS for name in declared(group)})


def request(options: Options) -> dict[str, Any]:
    """Return the options that the user chose. Equal requests for one model resolve to equal settings."""
    defaults = _defaults()
    stated = _as_stored({**asdict(options.job), **asdict(options.prompting), **asdict(options.engine)})
    changed = {name: value for name, value in stated.items() if value != defaults[name] or name == "model"}
    return changed | _as_stored(options.decoding)


def request_with_stamp(options: Options) -> dict[str, Any]:
    """Return the request and the stamp of the model's folder. The manifest stores this as `given`."""
    return request(options) | _folder_stamp(options.engine.model)


def _folder_stamp(model: str) -> dict[str, str]:
    """Return a hash of the file metadata in a model's folder, or nothing if the model is not a folder.

    The same path may later hold other files, even older ones. The stamp detects that without reading them.
    """
    try:
        with os.scandir(os.path.expanduser(model)) as entries:
            found = {entry.name: entry.stat() for entry in entries if entry.is_file()}
    except (OSError, ValueError):
        return {}
    metadata = sorted(
        (name, at.st_ino, at.st_size, at.st_mtime_ns, at.st_ctime_ns) for name, at in found.items()
    )
    return {_STAMP_KEY: hashlib.sha256(json.dumps(metadata).encode()).hexdigest()[:32]}


def resolved_settings(options: Options, column: str | None, model: ModelInfo) -> dict[str, Any]:
    """Return every option that changes results, with defaults filled in: the manifest's `settings`."""
    engine = replace(options.engine, revision=model.revision, max_length=model.max_length)
    settings = {**asdict(options.job), **asdict(model.prompting), **asdict(model.decoding), **asdict(engine)}
    return _as_stored({**settings, "column": column, "dtype": model.dtype})


def pinned_engine_options(options: EngineOptions, stored: Manifest) -> EngineOptions:
    """Return the options with the first run's dtype and revision, in case the hub or the hardware changed."""
    if options.dtype == "auto":
        options = replace(options, dtype=stored.settings["dtype"])
    if options.model == stored.model.name and options.revision == stored.given.get("revision"):
        options = replace(options, revision=stored.model.revision or options.revision)
    return options


class Vocabulary:
    """The tokens of a stored job's model. The tokenizer is loaded when the first one is asked for."""

    def __init__(self, stored: Manifest, make_engine: EngineFactory) -> None:
        model_impl = stored.settings.get("model_impl", "auto")
        options = EngineOptions(stored.model.name, stored.model.revision, device="cpu", model_impl=model_impl)
        engine = cache(lambda: make_engine(options))
        self.text: Callable[[int], str] = cache(lambda token: engine().text_of([token]))
        self.bytes: Callable[[int], bytes] = cache(lambda token: engine().bytes_of(token))


def is_same_request(options: Options, stored: Manifest) -> bool:
    """Return whether the job is certainly the stored one. If not, `check_settings` decides."""
    now = request_with_stamp(options)
    # If the model's folder has been deleted there is no stamp, and a finished job still counts as finished.
    return now == {
        name: value for name, value in stored.given.items() if name != _STAMP_KEY or _STAMP_KEY in now
    }


def check_input(found: Sequence[InputFile], stored: Manifest, folder: Path | str) -> None:
    """Raise Refused unless the input files have the same contents as when the job began."""
    if len(found) != len(stored.inputs):
        raise Refused(
            f"the input has changed: the job in {folder} had {len(stored.inputs)} files, "
            f"and now there are {len(found)}; {_ADVICE}"
        )
    for file, was in zip(found, stored.inputs, strict=True):
        if not is_unchanged(file, was):
            raise Refused(f"the input {file.path} has changed since the job in {folder} began; {_ADVICE}")


def check_settings(manifest: Manifest, stored: Manifest, folder: Path, retry_errors: bool) -> None:
    """Raise Refused, naming what changed, unless the model and the settings are those of the stored job."""
    defaults = _defaults()
    if unknown := sorted(stored.settings.keys() - defaults.keys()):
        raise Refused(f"the job in {folder} has the option {flag(unknown[0])}, which needs a newer batchgen")
    if manifest.model.fingerprint != stored.model.fingerprint:
        was, now = (f"{each.name} ({each.fingerprint[:12]})" for each in (stored.model, manifest.model))
        raise Refused(f"the job in {folder} began with the --model {was}, not {now}; {_ADVICE}")
    may_change = (*_MODEL_NAMES, *(_MAY_CHANGE_ON_RETRY if retry_errors else ()))
    # An option that did not exist when the job began counts as its default.
    before = defaults | stored.settings
    changed = [
        name for name, value in manifest.settings.items() if value != before[name] and name not in may_change
    ]
    if changed:
        changes = ", ".join(
            f"{flag(name)} was {_format(before[name])} and is now {_format(manifest.settings[name])}"
            for name in changed
        )
        could_retry = set(changed) <= set(_MAY_CHANGE_ON_RETRY)
        advice = "pass --retry-errors to apply this to the failed rows" if could_retry else _ADVICE
        raise Refused(f"the job in {folder} has other settings: {changes}; {advice}")
    if manifest.shape != stored.shape:
        raise Refused(
            f"the job in {folder} took its prompts from {stored.shape}, not {manifest.shape}; {_ADVICE}"
        )


def _format(value: Any) -> str:
    return "not set" if value in (None, [], {}) else format_value(value)
