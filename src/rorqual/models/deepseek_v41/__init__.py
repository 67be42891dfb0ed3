"""The text model of DeepSeek V4.1. `model.py` explains how its layers share their cache."""

from rorqual.models.deepseek_v41.architecture import DeepseekV41

__all__ = ["DeepseekV41"]
