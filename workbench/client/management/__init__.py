"""Listing, loading, unloading and uploading the models of one server."""
