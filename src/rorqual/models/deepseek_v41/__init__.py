"""DeepSeek V4.1's text model."""

from rorqual.models.deepseek_v41.architecture import DeepseekV41

__all__ = ["DeepseekV41"]
