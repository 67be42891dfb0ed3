"""The norm package."""

from rorqual.ops.norm.reference import Norm, inverse_rms, normalized, rms_norm

__all__ = ["Norm", "inverse_rms", "normalized", "rms_norm"]
