"""Calls to the planner. Its binary does the work, or has a server do it."""
