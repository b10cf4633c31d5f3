"""Sluicegate: a reverse proxy from raw completions to structured chat."""
