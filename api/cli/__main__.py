"""The entry point of the `mixfleet` command."""

import signal
import sys


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        # The imports take long enough for a SIGHUP to come. It waits until `serve` has a handler.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    from mixfleet.api.cli import app

    app.main()


if __name__ == "__main__":
    main()
