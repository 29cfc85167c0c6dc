"""Triton, as NVIDIA builds it for PyTriton. Its models take at most 8 rows in a request."""

import os
import sys
import sysconfig

import numpy as np
from pytriton.decorators import batch
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig


@batch
def matrix(rows):
    a, b, c = np.nan_to_num(rows, nan=7).T
    return {"score": (2 * a + b * c)[:, None]}


@batch
def columns(a, b, home):
    score = np.nan_to_num(a, nan=7) * (home == b"007") + b / 3
    return {"score": score, "double": 2 * score}


def tensors(width=1, **dtypes):
    return [Tensor(name=name, dtype=dtype, shape=(width,)) for name, dtype in dtypes.items()]


# Triton embeds the first libpython that it finds, which must be this interpreter's.
os.environ["LD_LIBRARY_PATH"] = sysconfig.get_config_var("LIBDIR")
config = TritonConfig(
    http_address="127.0.0.1", http_port=int(sys.argv[1]), allow_grpc=False, allow_metrics=False
)
small = ModelConfig(max_batch_size=8)
with Triton(config=config) as triton:
    inputs, outputs = tensors(3, rows=np.float64), tensors(score=np.float64)
    triton.bind("matrix", matrix, inputs, outputs, config=small)
    inputs = tensors(home=bytes, b=np.int64, a=np.float64)
    triton.bind("columns", columns, inputs, outputs + tensors(double=np.float64), config=small)
    triton.serve()
