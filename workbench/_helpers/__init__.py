"""Private helpers for files, display, forks and add-ons."""
