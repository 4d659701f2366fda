"""The arithmetic of a row, built once for each instruction set."""
