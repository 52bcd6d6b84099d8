"""Tells from a name whether a GPU kernel or an operator multiplies matrices."""

import re
from functools import lru_cache

_GEMM_KERNEL = re.compile(
    r"(?<!fb)gemm|gemv|matmul|nvjet|cijk_|xmma|(^|[\W_])(add|b|badd|scaled)?b?mm($|[\W_])"
    r"|marlin|machete|tinygemm|wvsplitk|fused_moe_kernel|fmoe_"
    r"|fprop|dgrad|wgrad|scudnn|winograd|conv(olve|olution|_fwd|_bwd|\dd)"
)
# Fused attention, and small kernels that are named after the GEMM beside them.
_OTHER_KERNEL = re.compile(
    r"flash(?!infer)|fmha|attn|attention|sdpa|^triton_(poi|red|per)_|elementwise_kernel"
    r"|finalize_|causal_conv|computew?(grad)?\w*offsets|repack"
)
_OPERATOR = re.compile(
    r"aten::(convolution(_backward)?|addmv_?|(mkldnn|_mps)_linear|\w*rnn(_layer)?(_backward)?)$"
    r"|aten::(fbgemm_linear_\w+_weight|_sparse_semi_structured_(linear|mm|addmm))"
    r"|(?!aten::)\w+::(?!\w*(pack|reorder))\w*?(linear|gemm|matmul|(?<![a-z])b?mm|conv|moe)"
)


@lru_cache(maxsize=1024)
def is_gemm_kernel(name: str) -> bool:
    """Convolutions count, as they run on the same units."""
    name = name.lower()
    return bool(_GEMM_KERNEL.search(name)) and not _OTHER_KERNEL.search(name)


def multiplies(operator: str) -> bool:
    """For operators that are not read as cases."""
    return bool(_OPERATOR.match(operator))
