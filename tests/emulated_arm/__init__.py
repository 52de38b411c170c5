"""Runs the CPU kernels as Arm code on an x86 host. plugin.py explains how."""
