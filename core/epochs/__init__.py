"""Typed epoch reports."""
