"""The source of libpyfmrt, the C library. `make lib` builds it, and nothing here is a Python module."""
