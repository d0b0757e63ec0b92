"""Devices, measured costs and wishes to a plan with its reasons. No I/O."""
