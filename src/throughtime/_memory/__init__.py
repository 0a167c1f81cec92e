"""Budgets and checkpoint schedules, as integer logic."""
