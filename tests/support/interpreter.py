"""Corrects what Triton's interpreter gets wrong: narrowing casts, bfloat16 products and run-time loop bounds."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

FLOATS = {
    "fp32": (torch.float32, torch.uint32),
    "fp16": (torch.float16, torch.uint16),
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
}


def cast_with_torch(data, source, target, rounding_mode):
    values = torch.from_numpy(np.ascontiguousarray(data).copy()).view(FLOATS[source.name][0])
    dtype, bits = FLOATS[target.name]
    return values.to(dtype).view(bits).numpy().reshape(np.shape(data))


def widened(handle):
    data = cast_with_torch(handle.data, handle.dtype.scalar, tl.float32, None).view(np.float32)
    return interpreter.TensorHandle(data, tl.float32)


def _hasten():
    """Half its time goes on patching the language for each call, and on overflow checks that nothing reads."""
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    builder, interpreter._patch_lang = interpreter.interpreter_builder, patch_once
    builder.options = replace(builder.options, sanitize_overflow=False)


@cache
def patch_interpreter():
    original_dot, original_patch = interpreter.InterpreterBuilder.create_dot, interpreter._patch_lang_tensor

    def create_dot(builder, a, b, *rest):
        return original_dot(builder, widened(a), widened(b), *rest)

    def patch_tensor(tensor, scope):
        original_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))

    _hasten()
    interpreter._convert_float = cast_with_torch
    interpreter.InterpreterBuilder.create_dot = create_dot
    interpreter._patch_lang_tensor = patch_tensor
