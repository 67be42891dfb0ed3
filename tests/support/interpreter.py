"""Patches Triton's interpreter, so that kernels compute on a CPU what they would on a GPU.

Without the patches, it mishandles narrowing casts, bfloat16 matmuls and loop bounds that a kernel computes.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

# This maps each of Triton's float types to torch's, and to the integer type in which the interpreter holds its bits.
TORCH_DTYPES = {
    "fp32": (torch.float32, torch.uint32),
    "fp16": (torch.float16, torch.uint16),
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
}


@cache
def patch_interpreter():
    """Applies all the patches, once in each process."""
    _remove_overhead()
    interpreter._convert_float = _cast_with_torch
    _compute_dots_in_float64()
    _allow_tensors_as_loop_bounds()


def _cast_with_torch(data, source_type, target_type, rounding_mode):
    """Casts between float types with rounding to nearest even, and returns the result's bits as a NumPy array."""
    source_dtype, _ = TORCH_DTYPES[source_type.name]
    target_dtype, bits_dtype = TORCH_DTYPES[target_type.name]
    values = torch.from_numpy(np.ascontiguousarray(data).copy()).view(source_dtype)
    return values.to(target_dtype).view(bits_dtype).numpy().reshape(np.shape(data))


def _compute_dots_in_float64():
    """Computes `tl.dot` in float64, and rounds once.

    NumPy has no bfloat16, so it would multiply the raw bits. In float32, a row's result would depend on its place in
    the tile, which it does not on a GPU.
    """

    def to_float64(handle):
        bits = _cast_with_torch(handle.data, handle.dtype.scalar, tl.float32, rounding_mode=None)
        return bits.view(np.float32).astype(np.float64)

    def create_float64_dot(builder, a, b, accumulator, *args):
        total = np.matmul(to_float64(a), to_float64(b)) + accumulator.data
        return interpreter.TensorHandle(total.astype(accumulator.data.dtype), accumulator.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = create_float64_dot


def _allow_tensors_as_loop_bounds():
    """Lets `range` take a scalar that the kernel computed, which the interpreter holds as an array of one element."""
    patch_lang_tensor = interpreter._patch_lang_tensor

    def patch_lang_tensor_with_index(tensor, scope):
        patch_lang_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_tensor = patch_lang_tensor_with_index


def _remove_overhead():
    """Halves the interpreter's time, by patching `triton.language` once for each module and skipping overflow checks.

    By default it patches the language again for each call, and computes overflow flags that nothing reads.
    """
    patch_lang = interpreter._patch_lang
    patched_modules = set()

    def patch_lang_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch_lang(function)
        return interpreter._LangPatchScope()  # An empty scope leaves the patches in place after the call.

    interpreter._patch_lang = patch_lang_once
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
