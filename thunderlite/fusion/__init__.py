"""Regions, the loop IR and its scheduler. Provisional: see docs/kernels.md."""
