"""Reads a checkpoint's generation_config.json. A setting that changes tokens is used, or gets a notice."""

from collections.abc import Collection, Mapping
from typing import Any

from batchgen.core.errors import Refused
from batchgen.core.option_parsing import flag

# Each of these tables gives the values at which a setting does nothing. Old configs list them all.
_SAMPLING: dict[str, tuple[float, ...]] = {
    "temperature": (0, 1),
    "top_p": (1,),
    "top_k": (-1, 0, 50),  # 50 is transformers' default
    "min_p": (0,),
}
_NEVER_USED: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], (1,)),
    **dict.fromkeys(["min_length", "min_new_tokens", "presence_penalty", "frequency_penalty"], (0,)),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"], (0,)),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff"], (0,)),
    **dict.fromkeys(["top_h", "stop_strings", "sequence_bias", "begin_suppress_tokens"], ()),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"], ()),
    "watermarking_config": (),
}
# The options that do the work of those settings.
_OPTIONS = {
    "num_beams": "beam",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}


class GenerationConfig:
    """The generation settings that a checkpoint's authors recommend. Their length limits are never used."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._stored = stored

    @property
    def defaults(self) -> dict[str, Any]:
        """The defaults for the options of `Decoding`."""
        stored = self._stored
        defaults = {"repetition_penalty": stored.get("repetition_penalty")}
        if stored.get("do_sample"):
            defaults |= {name: stored.get(name, 1.0 if name == "temperature" else None) for name in _SAMPLING}
        if (defaults.get("top_k") or 0) < 0:  # how vLLM spells "off"
            del defaults["top_k"]
        return {name: value for name, value in defaults.items() if value is not None}

    def bad_words(self, eos: Collection[int]) -> list[list[int]]:
        """Return the runs of tokens that `bad_words_ids` and `suppress_tokens` ban.

        As in transformers, only `suppress_tokens` can ban an EOS token.
        """
        words, suppressed = (self._stored.get(name) or [] for name in ("bad_words_ids", "suppress_tokens"))
        if not isinstance(words, list) or not all(map(_is_list_of_ids, words)):
            raise Refused(f"the model's bad_words_ids must be lists of token ids, not {words!r:.80}")
        if not _is_list_of_ids(suppressed):
            raise Refused(f"the model's suppress_tokens must be token ids, not {suppressed!r:.80}")
        words = [word for word in words if len(word) > 1 or (word and word[0] not in eos)]
        return words + [[token] for token in suppressed]

    def notices(self, given: Mapping[str, Any]) -> list[str]:
        """Name the settings that are not used, unless the `given` options take their place."""
        notices, opening = [], "the model's generation config sets"
        may_sample = given.get("beam", 1) == 1 and given.get("temperature") != 0
        sampling = {name: value for name, value in self._active(_SAMPLING).items() if name not in given}
        if sampling and may_sample and not self._stored.get("do_sample"):
            flags = " ".join(f"{flag(name)} {value}" for name, value in sampling.items())
            notices.append(
                f"{opening} {_listed(sampling)} without do_sample, which transformers ignores, and so does "
                f"batchgen; pass {flags} to follow it"
            )
        if unused := {
            name: value
            for name, value in self._active(_NEVER_USED).items()
            if _OPTIONS.get(name) not in given
        }:
            flags = ", ".join(flag(_OPTIONS[name]) for name in unused if name in _OPTIONS)
            advice = f"; see {flags}" if flags else ""
            notices.append(f"{opening} {_listed(unused)}, which batchgen does not apply{advice}")
        return notices

    def _active(self, neutral: Mapping[str, tuple[float, ...]]) -> dict[str, Any]:
        """Return the settings of a table whose values have an effect."""
        values = {name: self._stored.get(name) for name in neutral}
        return {name: value for name, value in values.items() if value not in (None, [], *neutral[name])}


def _is_list_of_ids(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(token, int) for token in value)


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r:.40}" for name, value in settings.items())
