"""This module loads a checkpoint's tokenizer, following its tokenizer.json.

`AutoTokenizer` takes the vocabulary from that file, but rebuilds the other parts as the tokenizer's class
defines them. That can differ from what the model was trained with: SmolLM2 loses its rule for digits.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchgen.core.errors import Refused


def load_tokenizer(folder: Path, config: Callable[[], Any], legacy: bool = False) -> Any:
    """Return transformers' tokenizer object. With `legacy`, it is `AutoTokenizer`'s, as in batchgen 0.1.0.

    `config` returns the model's config, which is slow to import, and which only `AutoTokenizer` needs.
    """
    file = folder / "tokenizer.json"
    try:
        tokenizer = _from_file(file, config) if file.is_file() and not legacy else _from_class(folder, config)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # each format's loader has exceptions of its own
        raise Refused(f"the tokenizer in {folder} cannot be loaded: {' '.join(str(error).split())}") from None
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()) + 1:  # transformers made it up
        raise Refused(f"{folder} has no tokenizer files")
    backend.no_truncation()
    backend.no_padding()
    return tokenizer


def _from_class(folder: Path, config: Callable[[], Any]) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, config=config(), trust_remote_code=False)


def _from_file(file: Path, config: Callable[[], Any]) -> Any:
    from transformers import TokenizersBackend

    # Some of Mistral's files have a wrong pattern, and transformers knows which models to correct. The
    # correction is for byte-level vocabularies, and would break an extended SentencePiece one.
    is_byte_level = b'"ByteLevel"' in file.read_bytes()
    tokenizer = TokenizersBackend.from_pretrained(file.parent, fix_mistral_regex=is_byte_level)
    if tokenizer.eos_token is None:  # old checkpoints, such as gpt2, leave special tokens to their class
        for name, token in _from_class(file.parent, config).special_tokens_map.items():
            if getattr(tokenizer, name, None) is None and token in tokenizer.added_tokens_encoder:
                setattr(tokenizer, name, token)
    return tokenizer
