"""Models that run in this process, with no server: one with `wb.local`, or a repository with `wb.connect`."""
