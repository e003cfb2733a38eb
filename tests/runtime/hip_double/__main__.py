"""`fuse`, on the double. The first argument is the chip."""

import sys

from fusion.commands import main
from tests.runtime.hip_double import plugged_in

status = 0
with plugged_in(sys.argv[1]):
    try:
        main(sys.argv[2:], "fuse")
    except SystemExit as exit_:
        status = exit_.code
sys.exit(status)
