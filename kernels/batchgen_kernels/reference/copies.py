from torch import Tensor


def copy_blocks(source: Tensor, target: Tensor, pairs: Tensor) -> None:
    origins, places = pairs.long().unbind(1)
    target[:, places.to(target.device)] = source[:, origins.to(source.device)].to(target.device)
