"""Compiled kernels, in Numba and Triton. Each has a portable torch equivalent that tests compare.

Conventions in the Numba kernels:

- Indices in inner loops are cast to unsigned types, so that Numba omits the check for negative
  indices.
- Constants and `prange` indices are cast to `np.int64` before a call. Numba would otherwise compile
  the callee again for each literal value, and for the unsigned index of a parallel loop.
- Work is divided into tasks by the input's shape alone, so that the order of summation, and hence
  the result, does not depend on the number of threads.
"""
