"""Copying a repository to where a server polls it."""
