"""Where the `okazu` command starts."""

import signal


def run() -> None:
    # Until a command runs, there is nothing to clean up, and Python would print a traceback.
    usual = signal.signal(signal.SIGINT, signal.SIG_DFL)
    from okazu.cli import main

    signal.signal(signal.SIGINT, usual)
    main(prog_name="okazu")


if __name__ == "__main__":
    run()
