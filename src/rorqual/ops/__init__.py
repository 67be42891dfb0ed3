"""The tensor operations that models and the sampler are built from, with one folder for each operation.

    reference.py   The torch reference implementation, which is the CPU path and the kernels' oracle.
    kernels.py     The Triton kernels, and a launcher with the name and arguments of each reference implementation.
    sm90.py        Gluon kernels that only Hopper runs, where the operation has any.

Callers import from the folder itself, and `common.dispatch` chooses between reference and launcher by device.
"""
