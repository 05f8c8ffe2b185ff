"""Server options, declared once: the flags of `jaxinfer serve` derive from these fields."""

import os
from dataclasses import dataclass, field
from typing import Any

from jaxinfer.errors import InvalidOption


def _option(default: Any, doc: str, *other_flags: str) -> Any:
    return field(default=default, metadata={"help": doc, "flags": other_flags})


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = _option("127.0.0.1", "Address to listen on; 0.0.0.0 is every interface.")
    port: int = _option(8000, "Port to listen on; 0 picks a free one.")
    api_key: str | None = _option(None, "Key that clients must send. Default: $JAXINFER_API_KEY, or none.")
    allowed_origins: tuple[str, ...] = _option((), "Origins whose web pages may call the server (CORS), or '*'.")
    file_storage_path: str | None = _option(
        None, "Folder of files and batches. Default: ~/.local/share/jaxinfer/port-PORT.", "--file-storage-pth"
    )
    weights_root: str | None = _option(None, "Let /update_weights_from_disk load from inside this folder.")
    drain_seconds: float = _option(20.0, "How long running requests may go on after SIGTERM.")
    ssl_certfile: str | None = _option(None, "Serve HTTPS with this PEM certificate chain.")
    ssl_keyfile: str | None = _option(None, "The certificate's private key, unless it is in the same file.")
    public_metrics: bool = _option(False, "Serve /metrics without the API key.")
    step_timeout: float = _option(300.0, "Seconds that one step may take before /health answers 503.")
    profile_dir: str | None = _option(None, "Folder for traces; it turns on /start_profile and /stop_profile.")
    lora_folder: str | None = _option(None, "Let clients with the API key load and unload adapters from this folder.")

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise InvalidOption(f"port={self.port} must be from 0 to 65535")
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise InvalidOption("the API key must not be empty, nor start or end with a space")
        if not 0 <= self.drain_seconds <= 86_400:
            raise InvalidOption(f"drain_seconds={self.drain_seconds} must be from 0 to 86400")
        if self.ssl_keyfile is not None and self.ssl_certfile is None:
            raise InvalidOption("--ssl-keyfile needs --ssl-certfile")
        if not self.step_timeout > 0:
            raise InvalidOption(f"step_timeout={self.step_timeout} must be above 0")
        if self.weights_root is not None and not os.path.isdir(os.path.expanduser(self.weights_root)):
            raise InvalidOption(f"--weights-root {self.weights_root} is not a folder")
        if self.lora_folder is not None and not os.path.isdir(os.path.expanduser(self.lora_folder)):
            raise InvalidOption(f"lora_folder={self.lora_folder} is not a folder")
        if self.lora_folder is not None and self.api_key is None:
            raise InvalidOption("--lora-folder lets a client change what others are served, so it needs --api-key")
        for origin in self.allowed_origins:
            if origin != "*" and ("://" not in origin or origin.count("/") != 2):
                raise InvalidOption(f"origin {origin!r} must look like https://example.com:8080, or be '*'")
