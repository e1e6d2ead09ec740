"""Compilers and their cache, kernel signatures, modules and kernels."""
