"""Layouts and resharding on real tensors. Nothing here knows of modules or plans."""
