"""A key-value logger with the interface, variables and files of OpenAI baselines' logger.

Importing it neither loads torch nor starts MPI.
"""

from mpirl.logger.current import (
    configure,
    debug,
    dump_tabular,
    dumpkvs,
    error,
    get_current,
    get_dir,
    getkvs,
    info,
    log,
    logkv,
    logkv_mean,
    logkvs,
    profile,
    profile_kv,
    record_tabular,
    reset,
    scoped_configure,
    set_comm,
    set_level,
    warn,
)
from mpirl.logger.current import default_directory as default_directory
from mpirl.logger.formats import check_formats as check_formats
from mpirl.logger.readers import read_csv, read_json, read_tb
from mpirl.logger.recorder import DEBUG, DISABLED, ERROR, INFO, WARN

__all__ = [
    "DEBUG",
    "DISABLED",
    "ERROR",
    "INFO",
    "WARN",
    "configure",
    "debug",
    "dump_tabular",
    "dumpkvs",
    "error",
    "get_current",
    "get_dir",
    "getkvs",
    "info",
    "log",
    "logkv",
    "logkv_mean",
    "logkvs",
    "profile",
    "profile_kv",
    "read_csv",
    "read_json",
    "read_tb",
    "record_tabular",
    "reset",
    "scoped_configure",
    "set_comm",
    "set_level",
    "warn",
]
