"""Plots of outputs and latencies. Each takes plain data and `ax=`, and returns the Axes that it drew on."""

from .canvas import panels, save
from .diagram import pipeline
from .latency import breakdown, curve, histogram, percentiles, timeline, trials
from .marking import entities
from .outputs import confusion, embeddings, images, similarity, top_k
from .tails import by_size, waterfall

__all__ = [
    "breakdown",
    "by_size",
    "confusion",
    "curve",
    "embeddings",
    "entities",
    "histogram",
    "images",
    "panels",
    "percentiles",
    "pipeline",
    "save",
    "similarity",
    "timeline",
    "top_k",
    "trials",
    "waterfall",
]
