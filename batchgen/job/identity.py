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

from batchgen.core.errors import JobChanged, Refused
from batchgen.core.option_parsing import declared, default_of, flag
from batchgen.core.options import GROUPS, PROMPT_LIMITS, SAMPLING_ONLY, EngineOptions, Options
from batchgen.core.plurals import counted
from batchgen.engine.protocol import EngineFactory, ModelInfo
from batchgen.inputs.changes import is_unchanged
from batchgen.inputs.files import InputFile
from batchgen.job.formatting import format_value
from batchgen.outputs.manifest import Manifest

# The model's fingerprint is compared in place of these, so a model may be moved or renamed.
_MODEL_NAMES = ("model", "revision")
_STAMP_KEY = "model_stamp"
ADVICE = "pass --update to keep the results that still hold, or --overwrite to start again"
# These only shape the output, or reach a result through what is read into its `Row`.
_NO_EFFECT_ON_A_ROW = (
    *("column", "template", "turns", "continuation", "text", "row_options", "prefill", "image", "key"),
    *("explode", "header", "quoting", "format", "keep", "drop", "parse"),
)
_SAMPLES_ONLY = ("seed", *(name for name in SAMPLING_ONLY if name != "temperature"))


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
    """Raise JobChanged unless the input files have the same contents as when the job began."""
    if len(found) != len(stored.inputs):
        raise JobChanged(
            f"the input has changed: the job in {folder} had {counted(len(stored.inputs), 'file')}, "
            f"and now it has {len(found)}; {ADVICE}"
        )
    for file, was in zip(found, stored.inputs, strict=True):
        if not is_unchanged(file, was):
            raise JobChanged(f"the input {file.path} has changed since the job in {folder} began; {ADVICE}")


def check_settings(manifest: Manifest, stored: Manifest, folder: Path, retry_errors: bool) -> None:
    """Raise JobChanged, naming what changed, unless the model and the settings are the stored job's."""
    defaults = _defaults()
    if unknown := sorted(stored.settings.keys() - defaults.keys()):
        raise Refused(f"the job in {folder} has the option {flag(unknown[0])}, which needs a newer batchgen")
    if manifest.model.fingerprint != stored.model.fingerprint:
        was, now = (f"{each.name} ({each.fingerprint[:12]})" for each in (stored.model, manifest.model))
        raise JobChanged(f"the job in {folder} began with the --model {was}, not {now}; {ADVICE}")
    may_change = (*_MODEL_NAMES, *(PROMPT_LIMITS if retry_errors else ()))
    if changed := [name for name in _changed(manifest, stored) if name not in may_change]:
        changes = _describe(changed, manifest, stored)
        could_retry = set(changed) <= set(PROMPT_LIMITS)
        advice = (
            "pass --retry-errors to apply this to the failed rows, or --update to all"
            if could_retry
            else ADVICE
        )
        raise JobChanged(f"the job in {folder} has other settings: {changes}; {advice}")
    if manifest.shape != stored.shape:
        raise JobChanged(
            f"the job in {folder} took its prompts from {stored.shape}, not {manifest.shape}; {ADVICE}"
        )


def why_results_differ(manifest: Manifest, earlier: Manifest) -> str | None:
    """Return why a row gets another result in a new job than in an earlier one, or None if it need not.

    A change of --max-tokens or --n is judged row by row.
    """
    if unknown := sorted(earlier.settings.keys() - _defaults().keys()):
        return f"it has the option {flag(unknown[0])}, which needs a newer batchgen"
    if manifest.model.fingerprint != earlier.model.fingerprint:
        was, now = (f"{each.name} ({each.fingerprint[:12]})" for each in (earlier.model, manifest.model))
        return f"--model was {was} and is now {now}"
    may_change = [*_MODEL_NAMES, *_NO_EFFECT_ON_A_ROW, *_SAMPLES_ONLY, "max_tokens", "n"]
    if not earlier.settings.get("truncate"):  # Each of its successful rows fitted as it was.
        may_change.append("truncate")
    if changed := [name for name in _changed(manifest, earlier) if name not in may_change]:
        return _describe(changed, manifest, earlier)
    if manifest.uses_date and manifest.today != earlier.today:
        return f"the chat template's date was {earlier.today} and is now {manifest.today}"
    return None


def why_samples_differ(manifest: Manifest, earlier: Manifest) -> str | None:
    """Return why sampled rows get other results, in a new job whose other rows need not."""
    changed = [name for name in _changed(manifest, earlier) if name in _SAMPLES_ONLY]
    if manifest.settings["key"] and not earlier.settings.get("key"):
        changed.append("key")
    return _describe(changed, manifest, earlier) or None


def _changed(manifest: Manifest, stored: Manifest) -> list[str]:
    """Return the settings that differ. One that did not exist when a job began counts as its default."""
    before = _defaults() | stored.settings
    return [name for name, value in (before | manifest.settings).items() if value != before[name]]


def _describe(names: list[str], manifest: Manifest, stored: Manifest) -> str:
    before = _defaults() | stored.settings
    return ", ".join(
        f"{flag(name)} was {_format(before[name])} and is now {_format(manifest.settings[name])}"
        for name in names
    )


def _format(value: Any) -> str:
    return "not set" if value in (None, [], {}) else format_value(value)
