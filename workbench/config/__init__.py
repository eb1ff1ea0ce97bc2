"""Model configurations: making, checking and storing them. Nothing here needs a server."""
