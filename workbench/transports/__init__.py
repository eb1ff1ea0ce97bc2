"""The one seam under `Model`: a transport prepares a request, sends it and decodes the reply."""
