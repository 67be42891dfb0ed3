"""Checks the operations that bring Engram's rows to the device."""

import torch

from tests.support.tolerances import EXACT, assert_rows_close


def check_unpack_embeddings(launcher, reference, out, values, exponents):
    expected = reference(torch.empty_like(out), values, exponents)
    actual = launcher(out, values, exponents)
    assert_rows_close(actual, expected, EXACT)
    return actual


CHECKS = {"unpack_embeddings": check_unpack_embeddings}
STATELESS_OPERATIONS = {"unpack_embeddings"}
