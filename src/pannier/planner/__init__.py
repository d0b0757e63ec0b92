"""Devices, measured costs and options to a plan with its reasons. No I/O."""
