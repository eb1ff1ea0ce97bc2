"""Add-on: putting a model into a repository, and taking it out."""
