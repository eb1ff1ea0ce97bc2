"""The ready-made Python steps of ensembles. They are copied into repositories, and import nothing of the workbench."""
