from torch import Tensor


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    wide = logits.float()
    values, ids = wide.topk(k)
    return values, ids, wide.logsumexp(1)
