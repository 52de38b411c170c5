"""The text layer without a model, and a tokenizer in the style of SentencePiece."""

import itertools
from datetime import date

import numpy as np
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors

from batchgen.core.options import Prompting
from batchgen.core.records import RequestOutput, Row, SequenceOutput
from batchgen.text.constraints import Constraints
from batchgen.text.processor import Processor
from batchgen.text.settings import JobSettings
from batchgen.text.tokenizer import Tokenizer

PIECES_TEMPLATE = (
    "{{ bos_token }}{{ strftime_now('%Y') if dated }}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}assistant:"
)


def sentencepiece_style():
    """Return a tokenizer that adds a BOS, drops a leading space, and spells unknown characters in bytes."""
    merges = [("▁", "▁"), ("l", "o"), ("▁", "w"), ("h", "e"), ("▁", "he")]
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefhilorstuw:()"]
    vocab = {word: token for token, word in enumerate(words + ["".join(pair) for pair in merges])}
    backend = Backend(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=PIECES_TEMPLATE,
    )


class TextLayer:
    """This runs the text layer without a model. The test supplies the generated tokens."""

    def __init__(self, wrapper, folder):
        wrapper.save_pretrained(folder)
        self.wrapper, self.tokenizer = wrapper, Tokenizer(folder, date(1999, 1, 2))

    def processor(self, prompting, max_length=4000, **decoding):
        constraints = Constraints(self.tokenizer, 400, [self.tokenizer.eos])
        return Processor(
            self.tokenizer, JobSettings(self.tokenizer, constraints, {}, prompting, decoding), 400, max_length
        )

    def prompt(self, value, max_length=4000, max_tokens=10, **prompting):
        [request] = self.processor(Prompting(**prompting), max_length, max_tokens=max_tokens).process_inputs(
            [Row(0, value)]
        )
        return request.prompt.tolist()

    def continuation(self, text):
        start = len(self.wrapper.encode("\n"))
        return self.wrapper.encode("\n" + text)[start:]

    def complete(self, tokens, prompt="def f():\n", **decoding):
        processor = self.processor(Prompting(chat=False), **decoding)
        [request] = processor.process_inputs([Row(0, prompt)])
        matchers = itertools.accumulate(
            tokens, lambda each, token: each.after(token), initial=request.matcher
        )
        end = request.matcher and next((count for count, each in enumerate(matchers) if each.ended), None)
        [result] = processor.process_output(
            RequestOutput(request, (SequenceOutput(tokens[:end], 0.0, "matcher" if end else "length"),))
        )
        return result.completions[0]


def allowed_tokens(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()
