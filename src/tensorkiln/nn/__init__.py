"""The layers and losses of neural networks, as functions of eager or traced tensors."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from tensorkiln.nn._activations import (
    elu,
    gelu,
    hardswish,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from tensorkiln.nn._dropout import dropout
from tensorkiln.nn._gradients import custom_gradient, stop_gradient
from tensorkiln.nn._layers import (
    attention,
    batch_norm,
    embedding,
    fake_quant,
    group_norm,
    layer_norm,
    linear,
    one_hot,
    rms_norm,
)
from tensorkiln.nn._losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    l1_loss,
    mse_loss,
)
from tensorkiln.nn._windows import average_pool, conv, conv_transpose, max_pool, resize
from tensorkiln.tracing import spellings as _spellings

__all__ = [
    "attention",
    "average_pool",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "custom_gradient",
    "dropout",
    "elu",
    "embedding",
    "fake_quant",
    "gelu",
    "group_norm",
    "hardswish",
    "huber_loss",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool",
    "mse_loss",
    "one_hot",
    "relu",
    "resize",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "stop_gradient",
]

if not _TYPE_CHECKING:
    _PYTORCHS = {
        "instance_norm": "group_norm",
        "interpolate": "resize",
        "pad": "tensorkiln.array.pad",
        "scaled_dot_product_attention": "attention",
        "tanh": "tensorkiln.array.tanh",
    }

    def __getattr__(name: str) -> object:
        raise _spellings.no_such_name(__name__, name, __all__, _PYTORCHS)
