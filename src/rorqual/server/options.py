"""What an operator chooses, beyond the engine's options."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ServerOptions:
    """Each is named after its flag."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: Sequence[str] = field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()  # spelled as browsers send them
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None

    served_model_name: Sequence[str] = ()
    chat_template: Path | None = None
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] = field(default_factory=dict)

    max_body_bytes: int = 32 << 20  # a million tokens of text, even if every character is escaped
    max_num_queued_reqs: int = 4096
    client_timeout: float = 60
    shutdown_timeout: float = 25  # Kubernetes kills after 30 s
    disable_log_stats: bool = False
