"""Runs a command under the file permissions of an ordinary user."""

import os


def restrict_command(command):
    """Return `command` without the capabilities by which root bypasses file permissions."""
    if os.geteuid() != 0:
        return command
    return ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner", *command]
