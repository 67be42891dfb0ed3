"""DeepSeek V4: Flash and Pro, in the first release and the DSpark one."""

from rorqual.models.deepseek_v4.architecture import DeepseekV4

__all__ = ["DeepseekV4"]
