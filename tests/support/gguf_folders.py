"""Folders of small GGUF files, named as in a published repository."""

import numpy as np

from tests.support import tiny

SIZES = [
    "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "BF16/m-BF16.gguf", "mmproj-F16.gguf", "imatrix.gguf",
    "MTP/mtp-m-Q8_0.gguf", "MTP/mtp-m-shared-Q8_0.gguf",
]  # fmt: skip
WEIGHT = {"weight": tiny.as_f32(np.ones(8))}


def write_ggufs(folder, paths):
    """Files that open, each with its path as its `general.name`."""
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        tiny.write(folder / path, {"general.architecture": "llama", "general.name": path}, WEIGHT)
    return folder


def write_with_mtp_apart(folder):
    """The tiny qwen35 as `m-F32.gguf`, with its MTP block in a file of its own, whose path is returned."""
    shape = tiny.SHAPES["qwen35"]
    keys, arrays = tiny.metadata(shape), tiny.tensors(shape)
    block = {name: array for name, array in arrays.items() if name.startswith("blk.2.")}
    plain = keys | {"qwen35.block_count": 2, "qwen35.nextn_predict_layers": None}
    tiny.write(folder / "m-F32.gguf", plain, arrays | dict.fromkeys(block))
    return tiny.write(folder / "mtp-m-F32.gguf", keys, block)
