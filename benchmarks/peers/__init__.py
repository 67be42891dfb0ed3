"""Comparisons of rorqual's kernels with the fastest public ones."""
