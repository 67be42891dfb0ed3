"""Checks the names under which a profile groups its kernels."""

import pytest

from rorqual.bench.forward.profiles import shorten_kernel_name


@pytest.mark.parametrize(
    ("signature", "name"),
    [
        ("void at::native::(anonymous namespace)::copy<4, float>(int, char*)", "at::native::copy"),
        ("void cutlass::device_kernel<gemm::Sm90<1, 2>>(Params)", "cutlass::device_kernel<gemm::Sm90>"),
        ("_sparse_attention_kernel", "_sparse_attention_kernel"),
        ("Memcpy DtoD (Device -> Device)", "Memcpy DtoD"),
    ],
)
def test_a_kernels_signature_is_shortened(signature, name):
    assert shorten_kernel_name(signature) == name
