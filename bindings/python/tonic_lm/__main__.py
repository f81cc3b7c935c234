"""The `tonic` program, which travels in the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which the program would inherit.
    program = str(Path(__file__).parent / "bin/tonic")
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
