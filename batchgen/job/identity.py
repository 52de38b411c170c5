"""A job's identity: the input's contents, the model's, and the options that change results."""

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
from batchgen.inputs.files import InputFile
from batchgen.job.formatting import format_value
from batchgen.outputs.manifest import Manifest

_MAY_CHANGE_ON_RETRY = ("truncate", "max_length")
_NAMES_THE_MODEL = ("model", "revision")  # the fingerprint stands for these, so a model may be moved
_STAMP = "model_stamp"
_ADVICE = "choose another --output, or pass --overwrite to start again"


def _as_stored(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that change results, as they come back from JSON."""
    counted = [
        name for group in GROUPS for name, (_, about) in declared(group).items() if about.changes_results
    ]
    chosen = {name: options[name] for name in counted if name in options}
    chosen |= {name: sorted(set(chosen[name])) for name in ("keep", "drop") if name in chosen}
    return dict(json.loads(json.dumps(chosen, default=str)))


def _defaults() -> dict[str, Any]:
    return _as_stored({name: default_of(group, name) for group in GROUPS for name in declared(group)})


def given(options: Options) -> dict[str, Any]:
    """What the user asked for. The same request always resolves to the same settings."""
    defaults = _defaults()
    stated = _as_stored({**asdict(options.job), **asdict(options.prompting), **asdict(options.engine)})
    changed = {name: value for name, value in stated.items() if value != defaults[name] or name == "model"}
    return changed | _as_stored(options.decoding)


def stamped(options: Options) -> dict[str, Any]:
    return given(options) | _stamp(options.engine.model)


def _stamp(model: str) -> dict[str, str]:
    """A folder's name may come to mean other files, even older ones. This tells without reading them."""
    try:
        with os.scandir(os.path.expanduser(model)) as entries:
            found = {entry.name: entry.stat() for entry in entries if entry.is_file()}
    except (OSError, ValueError):
        return {}
    marks = sorted(
        (name, at.st_ino, at.st_size, at.st_mtime_ns, at.st_ctime_ns) for name, at in found.items()
    )
    return {_STAMP: hashlib.sha256(json.dumps(marks).encode()).hexdigest()[:32]}


def in_force(options: Options, column: str | None, model: ModelInfo) -> dict[str, Any]:
    engine = replace(options.engine, revision=model.revision, max_length=model.max_length)
    settings = {**asdict(options.job), **asdict(model.prompting), **asdict(model.decoding), **asdict(engine)}
    return _as_stored({**settings, "column": column, "dtype": model.dtype})


def pinned(options: EngineOptions, stored: Manifest) -> EngineOptions:
    """A resumed job keeps what was resolved at first, though the hub or the hardware has changed."""
    if options.dtype == "auto":
        options = replace(options, dtype=stored.settings["dtype"])
    if options.model == stored.model.name and options.revision == stored.given.get("revision"):
        options = replace(options, revision=stored.model.revision or options.revision)
    return options


def token_texts(stored: Manifest, make_engine: EngineFactory) -> Callable[[int], str]:
    """Gives a token's text in a stored job's model, whose tokenizer is read only if one is asked for."""
    options = EngineOptions(stored.model.name, stored.model.revision, device="cpu")
    engine = cache(lambda: make_engine(options))
    return cache(lambda token: engine().text_of([token]))


def is_same_request(options: Options, stored: Manifest) -> bool:
    """True if the job is surely the stored one. This needs no model, so a finished job ends at once."""
    now = stamped(options)
    # A finished job outlives its model's folder.
    return now == {name: value for name, value in stored.given.items() if name != _STAMP or _STAMP in now}


def check_input(found: Sequence[InputFile], stored: Manifest, folder: Path) -> None:
    if len(found) != len(stored.inputs):
        raise Refused(
            f"the input has changed: the job in {folder} had {len(stored.inputs)} files, "
            f"and now there are {len(found)}; {_ADVICE}"
        )
    for file, was in zip(found, stored.inputs, strict=True):
        if (file.size, file.fingerprint) != (was.size, was.fingerprint):
            raise Refused(f"the input {file.path} has changed since the job in {folder} began; {_ADVICE}")


def check_settings(manifest: Manifest, stored: Manifest, folder: Path, retry_errors: bool) -> None:
    defaults = _defaults()
    if unknown := sorted(stored.settings.keys() - defaults.keys()):
        raise Refused(f"the job in {folder} has the option {flag(unknown[0])}, which needs a newer batchgen")
    if manifest.model.fingerprint != stored.model.fingerprint:
        was, now = (f"{each.name} ({each.fingerprint[:12]})" for each in (stored.model, manifest.model))
        raise Refused(f"the job in {folder} began with the --model {was}, not {now}; {_ADVICE}")
    free = (*_NAMES_THE_MODEL, *(_MAY_CHANGE_ON_RETRY if retry_errors else ()))
    # An option that did not exist when the job began counts as its default.
    before = defaults | stored.settings
    changed = [
        name for name, value in manifest.settings.items() if value != before[name] and name not in free
    ]
    if changed:
        changes = ", ".join(
            f"{flag(name)} was {_shown(before[name])} and is now {_shown(manifest.settings[name])}"
            for name in changed
        )
        could_retry = set(changed) <= set(_MAY_CHANGE_ON_RETRY)
        advice = "pass --retry-errors to apply this to the failed rows" if could_retry else _ADVICE
        raise Refused(f"the job in {folder} has other settings: {changes}; {advice}")
    if manifest.shape != stored.shape:
        raise Refused(
            f"the job in {folder} took its prompts from {stored.shape}, not {manifest.shape}; {_ADVICE}"
        )


def _shown(value: Any) -> str:
    return "not set" if value in (None, [], {}) else format_value(value)
