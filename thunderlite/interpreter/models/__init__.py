"""The interpreter's versions of C functions that would otherwise run Python code unseen."""
