"""Runs a plan under other libraries: transformers' Trainer, TRL and Accelerate."""
