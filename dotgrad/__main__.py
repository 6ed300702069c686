"""The `dotgrad` program. It imports little, so that Ctrl-C is handled almost from the start."""

import sys


def run() -> None:
    try:
        from dotgrad.cli import main

        main()
    except (KeyboardInterrupt, RuntimeError) as error:
        # Before Python 3.12, an interrupt while a class is made arrives as a RuntimeError.
        if not isinstance(error.__cause__ or error, KeyboardInterrupt):
            raise
        sys.exit(130)


if __name__ == "__main__":
    run()
