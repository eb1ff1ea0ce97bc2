"""Add-on: load tests, sweeps, comparing and tuning."""
