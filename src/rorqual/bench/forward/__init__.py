"""The benchmark behind `rorqual bench forward`, which times one step of the model runner on an exactly specified batch.

A case is one such batch, and a replay is one run of its step, with or without a CUDA graph. A case is timed in
`--samples` samples of `--iters` replays each. Its time is reported beside its floor, the roofline's lower bound.
"""
