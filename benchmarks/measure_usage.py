"""Write a command's resource usage to a file: measure_usage.py USAGE_FILE PROGRAM [ARGUMENT...]

A child inherits its parent's peak memory, so the parent must be a minimal process.
"""

import os
import sys

if __name__ == "__main__":
    usage_path, *command = sys.argv[1:]
    _, wait_status, resource_usage = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
    maxrss_unit_bytes = 1 if sys.platform == "darwin" else 1024
    with open(usage_path, "w", encoding="utf-8") as usage_file:
        exit_code = os.waitstatus_to_exitcode(wait_status)
        print(
            exit_code,
            resource_usage.ru_utime + resource_usage.ru_stime,
            resource_usage.ru_maxrss * maxrss_unit_bytes,
            file=usage_file,
        )
