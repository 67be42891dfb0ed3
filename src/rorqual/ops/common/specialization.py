"""Finds the properties of a launch's arguments that select a compiled variant, faster than Triton's binder does.

A key here holds at least all that Triton specializes on, so two launches with equal keys share a variant. Launches with
different keys may share one too. `tests/ops/common/test_launch_variants.py` compares the two on the installed Triton.

Looping over the arguments would take most of the time, so each combination of types gets a generated function.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import triton.language as tl
from torch import Tensor
from triton.backends.compiler import BaseBackend
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.jit import native_specialize_impl

# It takes a launch's arguments as they were written, and returns their key and the values of the kernel's parameters.
Binder = Callable[..., tuple[Hashable, tuple[Any, ...]]]

# For each type of argument, these are the items that it adds to a key. The type itself selects the generated function.
_KEY_SOURCES: dict[type, str] = {
    Tensor: "{0}.dtype, {0}.data_ptr() % 16 == 0,",
    TensorDescriptor: "{0}.base.dtype, tuple({0}.block_shape), {0}.layout,",
    tl.constexpr: "{0}.value,",
    tuple: "type({0}), get_tuple_key_function(*map(type, {0}))(*{0}),",
    bool: "",
    int: "{0} == 1, {0} % 16 == 0, -(2**31) <= {0} < 2**31, {0} < 2**63,",
    float: "",
    type(None): "",
}


def build_binder(kernel: Any, keywords: Sequence[str], types: Sequence[type]) -> Binder:
    """Returns the binder for calls whose arguments have these types, and whose last arguments have these keywords.

    For `launch(kernel, grid, x, BLOCK=64, num_warps=8)`, it is this function:

        lambda arg0, arg1, arg2: ((arg0.dtype, arg0.data_ptr() % 16 == 0, arg1, arg2), (arg0, arg1))
    """
    variables = [f"arg{i}" for i in range(len(types))]
    names = [*kernel.arg_names[: len(types) - len(keywords)], *keywords]
    runtime_names = {parameter.name for parameter in kernel.params if not parameter.is_constexpr}
    # The value of a constant parameter selects the variant, and so does that of an option such as `num_warps`.
    key_source = " ".join(
        _format_key_source(variable, arg_type) if name in runtime_names else f"{variable},"
        for name, variable, arg_type in zip(names, variables, types, strict=True)
    )

    variables_by_name = dict(zip(names, variables, strict=True))
    values_source = " ".join(f"{variables_by_name.get(name, f'defaults[{name!r}]')}," for name in kernel.arg_names)
    defaults = {parameter.name: parameter.default for parameter in kernel.params if parameter.has_default}
    return _generate_function(variables, f"(({key_source}), ({values_source}))", defaults=defaults)


@cache
def _get_tuple_key_function(*types: type) -> Callable[..., Hashable]:
    """Returns a function that takes the fields of a tuple, which have these types, and returns the tuple's key."""
    variables = [f"field{i}" for i in range(len(types))]
    key_source = " ".join(map(_format_key_source, variables, types))
    # The key must include the fields' types. One object stands for them all, which is faster to hash.
    return _generate_function(variables, f"(types_id, {key_source})", types_id=object())


def _format_key_source(variable: str, arg_type: type) -> str:
    for known_type, source in _KEY_SOURCES.items():
        if issubclass(arg_type, known_type):
            return source.format(variable)
    return f"specialize_with_triton({variable}),"


def _specialize_with_triton(arg: Any) -> Any:
    """Specializes an argument of any other type. The flags are those of a parameter without annotation or exemption."""
    return native_specialize_impl(BaseBackend, arg, False, True, True)


def _generate_function(parameters: Sequence[str], body: str, **scope: Any) -> Callable[..., Any]:
    scope.update(get_tuple_key_function=_get_tuple_key_function, specialize_with_triton=_specialize_with_triton)
    function: Callable[..., Any] = eval(f"lambda {', '.join(parameters)}: {body}", scope)
    return function
