"""How the commands write their logs: as plain lines, or as one JSON object a line."""

import json
import logging
from dataclasses import dataclass, field
from datetime import UTC, datetime

from jaxinfer.errors import InvalidOption

LEVELS, FORMATS = ("debug", "info", "warning", "error", "critical"), ("text", "json")
PACKAGES = ("jaxinfer", "jaxinfer_convert", "jaxinfer_serving")
REQUESTS, LOAD = "jaxinfer_serving.requests", "jaxinfer_serving.load"  # the loggers of those lines


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    log_level: str = field(default="info", metadata={"help": "One of debug, info, warning and error."})
    log_format: str = field(default="text", metadata={"help": "Either text, or json for one object a line."})

    def __post_init__(self) -> None:
        if self.log_level.lower() not in LEVELS:
            raise InvalidOption(f"--log-level {self.log_level} is not known; use {', '.join(LEVELS)}")
        if self.log_format not in FORMATS:
            raise InvalidOption(f"--log-format {self.log_format} is not known; use {' or '.join(FORMATS)}")


class JsonFormatter(logging.Formatter):
    """A record's `fields`, given as `extra`, join the object."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "logger": record.name, "message": record.getMessage()}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def configure(options: LogOptions) -> None:
    handler = logging.StreamHandler()
    if options.log_format == "json":
        handler.setFormatter(JsonFormatter())
        logging.captureWarnings(True)
    logging.basicConfig(format="%(message)s", handlers=[handler])
    for package in PACKAGES:
        logging.getLogger(package).setLevel(options.log_level.upper())
