"""Runs a plan: local shards, explicit collectives, and the module around them."""
