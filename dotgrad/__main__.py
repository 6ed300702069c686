"""The `dotgrad` program. It imports little, so that Ctrl-C is handled almost from the start."""

import gc
import sys


def run() -> None:
    # Collecting cycles would take much of a command's time, and free next to nothing. Commands
    # that run a user's code turn the collector on again.
    gc.disable()
    try:
        from dotgrad.cli import main

        main()
    except (KeyboardInterrupt, RuntimeError) as error:
        # Before Python 3.12, an interrupt while a class is made arrives as a RuntimeError.
        if not isinstance(error.__cause__ or error, KeyboardInterrupt):
            raise
        sys.exit(130)
    finally:
        if not gc.isenabled():
            gc.freeze()


if __name__ == "__main__":
    run()
