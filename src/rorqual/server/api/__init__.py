"""Defines the routes that use the model, and translates between each API's wire format and the engine."""
