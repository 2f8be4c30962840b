"""Vector kernels compiled with LLVM, replayed from a table by a pool of threads."""
