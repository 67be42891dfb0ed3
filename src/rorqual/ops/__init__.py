"""The tensor operations that models and the sampler are built from, with one folder for each operation.

    reference.py   The torch reference implementation, which is the CPU path and the kernels' oracle.
    kernels.py     A launcher with the name and arguments of each reference implementation. The portable Triton
                   kernels are here too, or in files that it imports.
    sm90.py        The entry to the Gluon kernels that only Hopper runs, where the operation has any. The files
                   `sm90_*.py` hold their parts.

Callers import from the folder itself, and `common.dispatch` chooses between reference and launcher by device.
"""
