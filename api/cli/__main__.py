"""The entry point of the `mixfleet` command."""

import signal
import sys


def main() -> None:
    if sys.argv[1:2] in (["serve"], ["gateway"]):
        # The imports take long enough for a SIGHUP to come. It waits until there is a handler.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    elif sys.argv[1:2] == ["tune-draft"]:  # so that it removes its unfinished checkpoint
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    from mixfleet.api.cli import app

    app.main()


if __name__ == "__main__":
    main()
