"""A TMA descriptor that is cheap to build, since an eager step builds several hundred."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor
from triton.experimental.gluon.nvidia import hopper


class TensorDescriptor(hopper.TensorDescriptor):  # type: ignore[misc]
    """Gluon's descriptor, without the slow checks in its constructor.

    `launch` runs those checks when it first launches a variant, which fixes the dtype, the block and the layout. At
    every launch, the driver refuses an empty shape, and an address or a stride that is not a multiple of 16 bytes.
    """

    def __post_init__(self) -> None:
        pass

    def check(self) -> None:
        super().__post_init__()

    @classmethod
    def from_tensor(cls, tensor: Tensor, block_shape: Sequence[int], layout: Any) -> Self:
        return cls(tensor, tensor.shape, tensor.stride(), block_shape, layout)
