"""Requests, scheduling, pages and text. Only `load` reaches torch."""
