"""The package for operations: a repository, what its Python models need, and the files that Docker reads."""
