"""Checks the operations on the residual: mHC, norms and Engram."""

CHECKS = {}
STATELESS_OPERATIONS = {"engram_gate", "hc_collapse", "hc_gates", "hc_post", "rms_norm"}
