"""torch's functions whose back end keeps a plan for each shape: that on a CPU, and on a GPU."""

from leakscope._model.records import CUDNN_ATTENTION, CUDNN_CONVOLUTION, CUFFT, ONEDNN

_CONVOLUTIONS = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]
_TRANSFORMS = [f"{kind}fft{n}" for kind in ("", "i", "r", "ir", "h", "ih") for n in ("", "2", "n")]
_ATTENTIONS = [
    "scaled_dot_product_attention",
    "_native_multi_head_attention",
    "_transformer_encoder_layer_fwd",
]

PLANNED = {
    **dict.fromkeys([*_CONVOLUTIONS, "convolution"], (ONEDNN, CUDNN_CONVOLUTION)),
    **dict.fromkeys([*_TRANSFORMS, "stft", "istft"], ("", CUFFT)),
    **dict.fromkeys(_ATTENTIONS, (ONEDNN, CUDNN_ATTENTION)),
    **dict.fromkeys(["linear", "matmul", "bmm", "addmm", "einsum", "gelu", "lstm"], (ONEDNN, "")),
}
