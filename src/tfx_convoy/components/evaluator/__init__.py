"""Evaluator blesses a model that meets its thresholds and is no worse than the served one."""
