"""RMS normalization."""

from rorqual.ops.norm.reference import RMSNorm, apply_rms_norm, inverse_rms, rms_norm

__all__ = ["RMSNorm", "apply_rms_norm", "inverse_rms", "rms_norm"]
