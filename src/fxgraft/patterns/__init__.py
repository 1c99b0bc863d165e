"""The pattern library: give one of these to `fg.Rule`, and see `help()` on each. Importing it traces nothing."""

from fxgraft.patterns.activations import geglu, gelu_tanh, swiglu
from fxgraft.patterns.causal import causal_attention
from fxgraft.patterns.convolutions import conv_norm
from fxgraft.patterns.dot_product import attention
from fxgraft.patterns.losses import linear_cross_entropy
from fxgraft.patterns.norms import add_rms_norm, layer_norm, rms_norm
from fxgraft.patterns.products import linear
from fxgraft.patterns.projections import gate_up, qkv
from fxgraft.patterns.rotary import rope, rope_interleaved

__all__ = [
    "add_rms_norm",
    "attention",
    "causal_attention",
    "conv_norm",
    "gate_up",
    "geglu",
    "gelu_tanh",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "qkv",
    "rms_norm",
    "rope",
    "rope_interleaved",
    "swiglu",
]
