"""Checks of the compiler and the emulator against NumPy, for `make check`."""
