"""Diagnosis of training runs."""
