"""The `shardwright` command: it becomes the bundled binary."""

import os
import signal
import sys

from shardwright._client.binary import environment, find_binary


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which would be inherited.
    os.execve(find_binary(), ["shardwright", *sys.argv[1:]], environment())


if __name__ == "__main__":
    main()
