"""`voxfuse bench` on a GPU that poses as an unknown one, with the cost model's rates deliberately wrong.

python tools/bench_wrong_rates.py FACTOR NAME ...

The cost model takes the GPU's clock to be FACTOR times what it would assume. That moves its balance between arithmetic
and memory, and so the plans that it proposes. Since those are timed beside cuDNN, no layer should lose much.
"""

import os
import sys
from dataclasses import replace
from unittest.mock import patch

from voxfuse import config
from voxfuse.cli import app


def main(factor, *arguments):
    def describe_wrongly(*reported, describe=config.describe_unknown_gpu):
        gpu = describe(*reported)
        return replace(gpu, clock=gpu.clock * float(factor))

    os.environ["VOXFUSE_GPU"] = "unknown"
    with patch.object(config, "describe_unknown_gpu", describe_wrongly):
        app(["bench", *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
