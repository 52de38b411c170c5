"""The engine as a job sees it: a model with its tokenizer, which takes rows of text and returns results."""

import gc
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import date
from functools import cache, partial

import torch

from batchgen.core import json_schemas
from batchgen.core.errors import Refused, RowError, Stopped
from batchgen.core.images import ImageProcessor
from batchgen.core.options import EngineOptions, Options
from batchgen.core.records import Counters, PartialCompletion, Request, Result, Row
from batchgen.core.status import announce
from batchgen.device.config import DeviceConfig, find_platform
from batchgen.device.loader import load_runner
from batchgen.device.runner import ModelRunner
from batchgen.engine.core import EngineCore
from batchgen.engine.protocol import ModelInfo
from batchgen.engine.stream import Stream
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.hub import ModelFiles
from batchgen.text import harmony
from batchgen.text.constraints import Constraints
from batchgen.text.documents import DocumentState
from batchgen.text.processor import Processor
from batchgen.text.settings import JobSettings
from batchgen.text.tokenizer import Tokenizer

# The longest time for which the engine collects rows before its first step, so that it can sort them by
# prefix. On a CPU waiting costs nothing, since tokenizing would take the same cores later.
FILL_SECONDS = {"cpu": 10.0, "cuda": 0.25}
# How many bytes of images a job reads ahead, where its rows hold them. A CPU runs few such rows at once.
IMAGE_WINDOW_BYTES = {"cpu": 32 << 20, "cuda": 1 << 30}


class TextEngine:
    """Wraps an `EngineCore` with a tokenizer. It implements `Engine`, which protocol.py describes."""

    def __init__(
        self,
        options: EngineOptions,
        *,
        today: date | None = None,
        legacy: bool = False,
        files: ModelFiles | None = None,
    ) -> None:
        self._options = options
        self._platform = find_platform(options.device)
        self._checkpoint = checkpoint = Checkpoint(
            files or options.model, options.revision, options.max_length, options.model_impl
        )
        self._device_config = DeviceConfig.choose(checkpoint.spec, checkpoint.dtype, self._platform, options)
        self._today = today or date.today()
        self._tokenizer = Tokenizer(
            checkpoint.tokenizer_folder, self._today, lambda: checkpoint.config, legacy
        )
        self._eos = checkpoint.eos | ({self._tokenizer.eos} if self._tokenizer.eos is not None else set())
        self._eos = harmony.corrected_eos(self._eos, self._tokenizer, checkpoint.spec.vocab)
        bad_words = checkpoint.generation_config.bad_words(self._eos)
        self._constraints = Constraints(self._tokenizer, checkpoint.spec.vocab, self._eos, bad_words, legacy)
        self._runner: ModelRunner | None = None
        self._engine: EngineCore | None = None
        self._stream: Stream | None = None
        self._latest_call = object()
        self._stepping = threading.RLock()
        self._fingerprint = checkpoint.fingerprint()
        self.device = str(self._platform.device)
        self.counters = Counters()
        self._notices: dict[str, None] = {}  # an ordered set, which the stream's threads add to
        self._notices_taken = 0
        # A stream holds this. If it referred to `self`, a dropped engine would keep its weights for a while.
        self._image_processor = cache(
            partial(_load_image_processor, checkpoint, self._tokenizer, options, self._notices.setdefault)
        )
        self._has_images: bool | None = None  # as in the options that were last resolved

    @property
    def kv_tokens(self) -> int:
        """The number of tokens that the KV cache can hold in every layer."""
        config = self._runner and self._runner.config
        return config.blocks // config.groups * config.block_size if config else 0

    @property
    def kv_used(self) -> float:
        return self._engine.kv_used if self._engine else 0.0

    def resolve(self, options: Options) -> ModelInfo:
        """Describe the model as it would run with these options. Raises Refused if it cannot."""
        settings, spec = self._settings(options).job, self._checkpoint.spec
        if settings.decoding.beam > self._platform.max_seqs:
            raise Refused(f"--beam can be at most {self._platform.max_seqs} on {self.device}")
        if (options.job.stride or 0) > spec.max_length:
            raise Refused(f"--stride can be at most a window's length, which is {spec.max_length} tokens")
        reasoning = self._constraints.reasoning(options.prompting)
        self._has_images, fingerprint = options.has_images, self._fingerprint
        weight_bytes = self._device_config.precision.weight_bytes(spec)
        # If only some rows have images and the model takes none, those rows fail and the job goes on.
        needs_images = options.needs_images or options.job.image
        if needs_images or (options.has_images and self._checkpoint.has_vision_tower):
            self._image_processor()
            if options.job.image and settings.template is None:
                raise Refused("images need a chat template: leave out --no-chat, or pass --chat-template")
            vision = self._checkpoint.vision
            fingerprint += f"+{vision.fingerprint}" if options.job.image else ""
            weight_bytes += vision.parameters * self._device_config.precision.torch_dtype.itemsize
        return ModelInfo(
            revision=self._checkpoint.revision,
            fingerprint=fingerprint,
            dtype=self._device_config.precision.name,
            device=self.device,
            max_length=spec.max_length,
            has_reasoning=reasoning is not None,
            closing_tokens=len(reasoning.closing) if reasoning else 0,
            today=self._today,
            uses_date=bool(settings.template and "strftime_now" in settings.template.source),
            weight_bytes=weight_bytes,
            kv_bytes_per_token=self._device_config.precision.token_bytes(spec),
            state_bytes=self._device_config.precision.state_bytes(spec),
            prompting=settings.prompting,
            decoding=settings.decoding,
        )

    def preview(self, rows: list[Row], options: Options) -> list[list[int] | RowError]:
        """Return each row's prompt as token ids, or the reason why the row would fail."""
        return [
            (each.context.tokens if isinstance(each.context, DocumentState) else each.prompt).tolist()
            if isinstance(each, Request)
            else RowError(each.error_code or "", each.error or "")
            for each in self._processor(options).process_inputs(rows)
        ]

    def text_of(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens)

    def bytes_of(self, token: int) -> bytes:
        return b"" if token in self._tokenizer.special_tokens else self._tokenizer.token_bytes(token)

    def load(self) -> None:
        if self._runner is None:
            announce(f"loading the weights on {self.device}")
            self._runner = load_runner(self._checkpoint, self._eos, self._device_config, self._has_images)

    def stream(
        self, rows: Iterable[Row], options: Options, stop: threading.Event | None = None
    ) -> Generator[list[Result], None, None]:
        """Yield one result for each row, in order of finishing. A new stream ends the one before it."""
        processor = self._processor(options)
        fill_seconds = FILL_SECONDS[self._platform.device.type] if self._options.prefix_sharing else 0.0
        window_bytes = IMAGE_WINDOW_BYTES[self._platform.device.type] if options.has_images else None
        self._latest_call = call = object()
        with self._runner_for(call):
            self.load()
            assert self._runner is not None
            # An engine that finished its rows is reused, with its prefix cache and its length statistics.
            if self._engine is None or (self._stream and not self._stream.finished):
                self._engine = EngineCore(
                    self._runner, prefix_sharing=self._options.prefix_sharing, counters=self.counters
                )
            self._stream = stream = Stream(
                self._engine, processor, stop or threading.Event(), fill_seconds, window_bytes
            )
        try:
            with closing(stream.run(rows)) as steps:
                while True:
                    with self._runner_for(call):
                        if (results := next(steps, None)) is None:
                            return
                    yield results
        except torch.OutOfMemoryError:
            raise Stopped(f"{self.device} ran out of memory; run again with a smaller --kv-cache") from None

    def partial_rows(self) -> dict[int, tuple[PartialCompletion, ...]]:
        return self._stream.partial_rows() if self._stream else {}

    def take_notices(self) -> list[str]:
        notices = list(self._notices)[self._notices_taken :]
        self._notices_taken += len(notices)
        return notices

    def close(self) -> None:
        """Free the weights and the cache."""
        self._latest_call = object()
        with self._stepping:
            if self._runner is not None:
                self._runner.close()
                self._runner = self._engine = self._stream = None
                gc.collect()
                if self._platform.device.type == "cuda":
                    torch.cuda.empty_cache()

    @contextmanager
    def _runner_for(self, call: object) -> Iterator[None]:
        """Lock the runner for one step of a call, or raise Stopped if a later call has taken it over."""
        with self._stepping:
            if self._latest_call is not call:
                raise Stopped("this stream was given up: its generator has been closed or used again")
            yield

    def _settings(self, options: Options) -> JobSettings:
        defaults = self._checkpoint.generation_config.defaults
        return JobSettings(
            self._tokenizer,
            self._constraints,
            defaults,
            options.prompting,
            options.decoding,
            options.parse_calls,
        )

    def _processor(self, options: Options) -> Processor:
        if not (options.job.is_scoring or options.decoding.get("choice")):  # those generate nothing
            self._notices |= dict.fromkeys(self._checkpoint.generation_config.notices(options.decoding))
        settings, spec, notify = self._settings(options), self._checkpoint.spec, self._notices.setdefault
        self._notices |= dict.fromkeys(json_schemas.notices(settings.job.decoding.json_schema))
        return Processor(
            self._tokenizer,
            settings,
            spec.vocab,
            spec.max_length,
            notify,
            options.job.stride,
            self._image_processor,
        )


def _load_image_processor(
    checkpoint: Checkpoint, tokenizer: Tokenizer, options: EngineOptions, notify: Callable[[str], None]
) -> ImageProcessor:
    """Return the model's image processor, or raise Refused if it cannot be given images."""
    if options.deterministic:
        raise Refused("--deterministic does not support images: a vision tower's sums have no fixed order")
    return checkpoint.vision.image_processor(tokenizer.special_spelling, notify)
