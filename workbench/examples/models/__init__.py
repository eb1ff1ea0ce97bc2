"""The Python steps of the `embed` ensemble. They are copied into repositories, not imported."""
