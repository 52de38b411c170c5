"""Opens a checkpoint, and learns all that its small files can tell before the weights are downloaded."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
import transformers

from batchgen.core.errors import Refused
from batchgen.model.config import DAMAGED, ConfigReader, refuse_bidirectional
from batchgen.model.config_cache import ResolvedConfig, remembered
from batchgen.model.families import FAMILIES, MULTIMODAL
from batchgen.model.generation_config import GenerationConfig
from batchgen.model.hub import ModelFiles
from batchgen.model.lora import MergedWeights, check_adapter
from batchgen.model.quantized.packing import find_packing
from batchgen.model.quantized.settings import read_quantization
from batchgen.model.spec import Spec
from batchgen.model.stacked_experts import UnstackedWeights
from batchgen.model.transformers_impl.spec import TransformersSpec, Unsupported
from batchgen.model.weights import StoredWeights, Weights, names_in, our_name

if TYPE_CHECKING:
    from batchgen.model.vision.model import VisionModel

GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
NAMES_CODE = re.compile(r"auto_map|_?(attn|experts)_implementation(_internal)?")


class Checkpoint:
    """A model's config, spec and generation settings. For a LoRA adapter, they are its base model's."""

    def __init__(
        self,
        source: str | ModelFiles,
        revision: str | None = None,
        max_length: int | None = None,
        model_impl: str = "auto",
    ) -> None:
        self.files = own = ModelFiles(source, revision) if isinstance(source, str) else source
        model = own.name
        self.revision = own.revision
        self._own = own
        self._adapter = own.read_json("adapter_config.json")
        if self._adapter is not None:
            with _refusals_name(model):
                check_adapter(self._adapter)
                self.files = ModelFiles(
                    self._adapter["base_model_name_or_path"], self._adapter.get("revision")
                )
        self.tokenizer_folder = (own if any(own.folder.glob("tokenizer*")) else self.files).folder
        stored = self.files.read_json("config.json")
        self.files.refuse_gguf(has_config=stored is not None)
        if stored is None:
            raise Refused(f"{model} has no config.json, so it is not a model in the format of transformers")
        self._stored = stored
        with _refusals_name(model):
            self._quantization = read_quantization(stored, self.files.read_json)
            resolve = partial(self._resolve, max_length, model_impl)
            self._resolved = remembered(resolve, stored, max_length, model_impl)
        self.spec = self._resolved.spec
        if self._quantization.formats and self._adapter is None:  # An adapter widens what it changes.
            packing = find_packing(self.spec, self._quantization, self._tensor_names())
            self.spec = replace(self.spec, packing=packing)
        self._generation = self.files.read_json("generation_config.json") or stored
        self.generation_config = GenerationConfig(self._generation)

    @cached_property
    def config(self) -> Any:
        """transformers' config object. It is slow to import, and text on our decoder does not need it."""
        return read_config(self._stored)

    def _resolve(self, max_length: int | None, model_impl: str) -> ResolvedConfig:
        config = self.config
        text, is_native = config.get_text_config(), _is_native(config)
        runs_natively = model_impl == "native" or (model_impl == "auto" and is_native)
        return ResolvedConfig(
            spec=read_spec(config, max_length) if runs_natively else self._transformers_spec(max_length),
            model_type=config.model_type,
            is_native=is_native,
            dtype=str(config.dtype or text.dtype).removeprefix("torch."),  # Qwen3.5 has only the latter.
            has_vision_config=getattr(config, "vision_config", None) is not None,
            has_attn_factor="attn_factor" in (getattr(text, "rope_parameters", None) or ()),
        )

    def _transformers_spec(self, max_length: int | None) -> Spec:
        from batchgen.model.transformers_impl.inspection import trace_spec

        lacks = "--model-impl transformers does not support"
        if self._adapter is not None:
            raise Refused(f"{lacks} LoRA adapters; merge it into its base with PEFT first")
        if self._quantization.formats:
            raise Refused(f"{lacks} quantized checkpoints; use the original one, with --quantize if need be")
        try:
            return trace_spec(self.config, max_length)
        except Unsupported as reason:
            raise Refused(f"{reason}; {self.alternative}") from None

    @property
    def alternative(self) -> str:
        """What to try if transformers' layers cannot run the model."""
        if _is_native(self.config):
            return "batchgen's own decoder knows this family, so try --model-impl native"
        return (
            f"run it with transformers' own generate, or choose one of these families: {_native_families()}"
        )

    @property
    def dtype(self) -> torch.dtype:
        """The weights' type in the config. Without one it is float32, or bfloat16 if some are packed."""
        default = torch.bfloat16 if self.spec.packing else torch.float32
        return getattr(torch, self._resolved.dtype, default)

    @property
    def eos(self) -> set[int]:
        """The EOS tokens of both config files. Often one has the end of a turn, and one that of a text."""
        found = [
            each.get("eos_token_id")
            for each in (self._generation, self._stored, self._stored.get("text_config") or {})
        ]
        return {
            token for ids in found for token in (ids if isinstance(ids, list) else [ids]) if token is not None
        }

    @property
    def notices(self) -> list[str]:
        """Whether the model runs slowly, and what its config asks for that is left out here."""
        notices, family = [], self._resolved.model_type
        if isinstance(self.spec, TransformersSpec):
            why = "" if self._resolved.is_native else f"batchgen's decoder lacks {family}, so "
            notices.append(f"{why}{self.files.name} runs with transformers' layers, which is slower")
            notices += [f"{self.files.name}: {self.spec.notice}"] if self.spec.notice else []
        if any(name.startswith("AutoModel") for name in self._stored.get("auto_map") or ()):
            notices.append(
                f"{self.files.name} comes with model code of its own, which is never run; "
                f"it runs as transformers' {family}"
            )
        if self._resolved.has_attn_factor:
            notices.append(f"{self.files.name} sets YaRN's attn_factor, which is ignored, as in transformers")
        return notices

    @property
    def has_vision_tower(self) -> bool:
        """Whether the model has a vision tower of a family that can be run."""
        from batchgen.model.vision.families import FAMILIES

        is_known = self._resolved.model_type in FAMILIES and not isinstance(self.spec, TransformersSpec)
        return is_known and self._resolved.has_vision_config

    @cached_property
    def vision(self) -> "VisionModel":
        """The model's image processor and vision tower. Raises Refused if it cannot be given images."""
        from batchgen.model.vision.model import VisionModel

        return VisionModel(self)

    def weights(self) -> Weights:
        """Return the weights, downloading them if need be."""
        if isinstance(self.spec, TransformersSpec):
            return StoredWeights(self.files.weights())
        aliases = self.spec.names.aliases
        stored = StoredWeights(self.files.weights(), self._quantization, aliases, self.spec.names.transposed)
        base = UnstackedWeights(stored, self.spec)
        if self._adapter is None:
            return base
        files = self._own.weights(("adapter_model.safetensors", "adapter_model.bin"))
        adapter = StoredWeights(files, aliases=aliases)
        return MergedWeights(base, adapter, self._adapter, self.spec)

    def _tensor_names(self) -> list[str]:
        """Return the names of the tensors, if they can be known without a download."""
        index = self.files.read_json("model.safetensors.index.json") or {}
        stored = index.get("weight_map") or names_in(self.files.folder / "model.safetensors")
        return [our_name(name, self.spec.names.aliases) for name in stored]

    def fingerprint(self) -> str:
        return "+".join(files.fingerprint() for files in dict.fromkeys([self.files, self._own]))


@contextmanager
def _refusals_name(model: str) -> Iterator[None]:
    try:
        yield
    except Refused as reason:
        raise Refused(f"{model} cannot be run: {reason}") from None


def read_config(stored: dict[str, Any]) -> Any:
    """Return transformers' config object for the contents of a config.json."""
    family = stored.get("model_type")
    if not isinstance(family, str):
        raise Refused("its config.json has no model_type, so it is not a model in the format of transformers")
    heads = stored.get("architectures") or ["ForCausalLM"]
    if not any(name.endswith((*GENERATING_HEADS, "Decoder")) for name in heads):
        raise Refused(f"it is a {heads[0]}, which does not generate text; use a causal language model")
    if family not in transformers.CONFIG_MAPPING:
        advice = "upgrade it"
        if stored.get("auto_map"):
            advice = (
                "the checkpoint's own code is never run, so upgrade it or look for a converted checkpoint"
            )
        raise Refused(f"transformers {transformers.__version__} does not know {family!r}; {advice}")
    try:
        config = transformers.CONFIG_MAPPING[family].from_dict(_cleaned(stored))
    except Exception as error:  # Each family validates its config with exceptions of its own.
        raise Refused(f"its config.json is not valid: {' '.join(str(error).split())}") from None
    try:
        config.get_text_config()
    except ValueError:
        raise Refused("it is made of several text models; use a causal language model") from None
    _refuse_custom_class(stored.get("auto_map") or {}, config)
    return config


def _cleaned(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a config without the settings, at any depth, that could name code to fetch and run."""

    def clean(each: dict[str, Any]) -> Any:
        if each.keys() == {"__float__"}:  # JSON has no infinity, so transformers saves it in this way.
            return float(each["__float__"])
        return {name: value for name, value in each.items() if not NAMES_CODE.fullmatch(name)}

    return json.loads(json.dumps(stored), object_hook=clean)


def read_spec(config: Any, max_length: int | None = None) -> Spec:
    """Return the spec of a config's text model, for sequences of at most `max_length` tokens."""
    text = config.get_text_config()
    if not _is_native(config):
        family = config.model_type if text.model_type in FAMILIES else text.model_type
        raise Refused(
            f"batchgen's decoder does not know {family!r}, so try --model-impl transformers; "
            f"it knows {_native_families()}"
        )
    reader = ConfigReader(text)
    spec = FAMILIES[text.model_type](reader)
    if text is not config:
        refuse_bidirectional(config)
        names = spec.names.ignoring(MULTIMODAL[config.model_type])
        spec = replace(spec, names=names, tied=getattr(config, "tie_word_embeddings", spec.tied))
    for each in spec.attentions:
        if each.heads % each.kv_heads:
            raise Refused(f"its {each.heads} heads cannot share {each.kv_heads} KV heads evenly; {DAMAGED}")
    reader.refuse_unread()
    if max_length and max_length > spec.max_length:
        raise Refused(f"--max-length {max_length} is above its {spec.max_length} positions; lower it")
    length = max_length or spec.max_length
    # A window that no sequence outgrows would only cost time.
    spec = spec.with_attention(lambda _, each: {"window": 0} if each.window >= length else {})
    return replace(spec, max_length=length)


def _is_native(config: Any) -> bool:
    text = config.get_text_config()
    return text.model_type in FAMILIES and (text is config or config.model_type in MULTIMODAL)


def _native_families() -> str:
    return ", ".join(sorted({name.removesuffix("_text") for name in FAMILIES} | set(MULTIMODAL)))


def _refuse_custom_class(auto_map: dict[str, Any], config: Any) -> None:
    """Refuse a checkpoint whose own code defines another model than the one that its `model_type` names.

    Many checkpoints carry a copy of their family's code from before transformers had it. The class then has
    the same name as in transformers.
    """
    family = re.sub("(Text)?Config$", "", type(config).__name__)
    custom = auto_map.get("AutoModelForCausalLM")
    if custom and str(custom).rpartition(".")[2] not in [family + head for head in GENERATING_HEADS]:
        raise Refused(
            f"its auto_map asks for {custom}, and a checkpoint's code is never run; if that class computes "
            f"what transformers' {family} does, remove auto_map from config.json in a copy of the model"
        )
