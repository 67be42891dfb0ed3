"""DeepSeek V4 Flash and Pro, in both the first release, which has MTP, and the later one, which has DSpark."""

from rorqual.models.deepseek_v4.architecture import DeepseekV4

__all__ = ["DeepseekV4"]
