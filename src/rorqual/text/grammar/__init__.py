"""Compiles and validates the grammars of structured output, using llguidance."""
