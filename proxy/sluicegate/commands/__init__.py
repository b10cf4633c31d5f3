"""The commands of the `sluicegate` program."""
