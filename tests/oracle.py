"""What transformers generates, in the shape of our results."""

import torch


def uses_cache(model):
    """Where Phi-3 changes to its long angles, transformers 5.17 drops its cache and never fills it again."""
    return model.config.model_type != "phi3"


def greedy(model, prompt, eos, max_tokens, **options):
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        do_sample=False,
        eos_token_id=eos,
        pad_token_id=0,
        use_cache=uses_cache(model),
        **options,
    )
    return output[0, len(prompt) :].tolist()


def beams(model, prompt, eos, max_tokens, beam, n, **options):
    """Each hypothesis's tokens and score, best first."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        do_sample=False,
        num_beams=beam,
        use_cache=uses_cache(model),
        num_return_sequences=n,
        eos_token_id=eos,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    tokens = [
        row[len(prompt) : len(prompt) + length].tolist()
        for row, length in zip(output.sequences, lengths, strict=True)
    ]
    return tokens, output.sequences_scores.tolist()


@torch.no_grad()
def logprobs(model, prompt, tokens):
    """[len(tokens), vocab]: the distribution that each token was chosen from."""
    ids = torch.tensor([[*prompt, *tokens[:-1]]], device=model.device)
    if "long_factor" in (
        getattr(model.config, "rope_parameters", None) or {}
    ):  # a pass depends on its length
        passes = [model(ids[:, :end]).logits[0, -1] for end in range(len(prompt), ids.shape[1] + 1)]
        return torch.stack(passes).float().log_softmax(1).cpu()
    return model(ids).logits[0, len(prompt) - 1 :].float().log_softmax(1).cpu()


def own_logprobs(model, prompt, tokens):
    return logprobs(model, prompt, tokens)[range(len(tokens)), tokens]
