"""Code that several operations share: dispatch, kernel launching, number formats and device functions."""
