"""Passes on what native code writes to standard error, with one line in place of JAX's report of a dead peer.

JAX's runtime then aborts the process from a thread of its own, so only another can have the last word.
This file is run as that process, and imports nothing of meshlm's.
"""

import contextlib
import re
import sys

LOST_PROCESS = (
    "Another process of this run has ended or stopped answering. What was saved is intact: run the same "
    "command again on every host to go on."
)
_FATAL = b"Terminating process because the JAX distributed service detected fatal errors"
_BEFORE = re.compile(
    rb"[WE]\d{4} .* (preemption_sync_manager|coordination_service\w*)\.cc:.*"
    rb"(Socket closed|Connection re|Failed to cancel|Polled an error|heartbeat)"
    rb"|Additional GRPC error information|:UNKNOWN:Error received from peer"
)

if __name__ == "__main__":
    for line in sys.stdin.buffer:
        if _FATAL in line:
            print(f"Error: {LOST_PROCESS}", file=sys.stderr, flush=True)
            sys.stdin.buffer.read()
        elif not _BEFORE.match(line):
            with contextlib.suppress(OSError):  # The terminal may have closed.
                sys.stderr.buffer.write(line)
                sys.stderr.buffer.flush()
