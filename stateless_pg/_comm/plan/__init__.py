"""Checks a call's arguments, and breaks the call into steps that any backend can do."""
