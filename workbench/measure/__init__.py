"""Measuring models: load, runs, sweeps, comparison, verification and tuning."""
