"""Private APIs that a call outside any graph needs. Importing this loads neither Dynamo nor Inductor."""

from functools import partial

import torch

# These are the getters behind `torch.backends.cudnn`, whose properties are too slow to read on every call.
cudnn_conv_precision = partial(torch._C._get_fp32_precision_getter, "cuda", "conv")
is_cudnn_enabled = torch._C._get_cudnn_enabled
is_cudnn_deterministic = torch._C._get_cudnn_deterministic
