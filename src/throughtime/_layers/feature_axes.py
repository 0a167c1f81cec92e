"""The axes of a frame that torch's stateless modules work along."""

from itertools import takewhile

from torch import nn

ALONG_AN_AXIS = (nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.GLU)


def feature_axes(module: nn.Module) -> int:
    """How many axes a frame must have for an unwrapped module. With fewer, the module would mix frames."""
    if isinstance(module, nn.Sequential):
        return max(map(feature_axes, takewhile(lambda part: not isinstance(part, nn.Embedding), module)), default=0)
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return len(module.normalized_shape)
    return int(isinstance(module, (nn.Linear, *ALONG_AN_AXIS)))
