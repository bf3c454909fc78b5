"""The package's loggers. NIXL_LOG_LEVEL sets their level, and FARCOPY_LOG the library's."""

import logging
import os
from typing import Any

__all__ = ["LOGGING_CONFIG", "get_logger", "set_log_level_by_env", "setup_logging"]

_FORMAT = "%(name)s: %(levelname)s: %(message)s"
_LEVELS = {"TRACE": "DEBUG", "WARN": "WARNING", "FATAL": "CRITICAL"}

# What setup_logging does, in the form of logging.config.dictConfig.
LOGGING_CONFIG: dict[str, Any] = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"nixl": {"format": _FORMAT}},
    "handlers": {"nixl": {"class": "logging.StreamHandler", "formatter": "nixl"}},
    "loggers": {"nixl": {"handlers": ["nixl"], "level": "INFO", "propagate": False}},
}


def set_log_level_by_env(nixl_logger: logging.Logger) -> None:
    """Gives a logger the level in NIXL_LOG_LEVEL, if that is set."""
    wanted = os.environ.get("NIXL_LOG_LEVEL", "").upper()
    if not wanted:
        return
    try:
        nixl_logger.setLevel(_LEVELS.get(wanted, wanted))
    except ValueError:
        nixl_logger.warning("NIXL_LOG_LEVEL is %r, which is no level", wanted)


def setup_logging() -> None:
    """Sends the logger `nixl` to stderr, unless the program has already given it a handler."""
    # dictConfig would close every handler of the program.
    root = logging.getLogger("nixl")
    if root.handlers:
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(_FORMAT))
    root.addHandler(handler)
    root.propagate = False
    root.setLevel(root.level or logging.INFO)
    set_log_level_by_env(root)


def get_logger(name: str) -> logging.Logger:
    """A child of the logger `nixl`."""
    setup_logging()
    return logging.getLogger(f"nixl.{name}")
