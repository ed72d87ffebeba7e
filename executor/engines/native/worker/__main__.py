"""Arguments: the descriptor of a socket to the driver, then any cores to stay on."""

import faulthandler
import logging
import os
import signal
import socket
import sys
from threading import Thread

from mixfleet.common.threads import collect_seldom
from mixfleet.executor.engines.native.worker.loop import DriverChannel, Warnings, beat, serve


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the front drains, and then ends its workers
        signal.signal(number, signal.SIG_IGN)
    faulthandler.enable()  # a crash in a kernel leaves its stack in the log
    logging.basicConfig(format="%(asctime)s %(process)d %(message)s")
    logging.getLogger("mixfleet").setLevel(logging.INFO)
    descriptor, *cores = map(int, sys.argv[1:])
    if cores:
        os.sched_setaffinity(0, cores)  # before any thread starts, so that all inherit it
    channel = DriverChannel(socket.socket(fileno=descriptor))
    logging.getLogger("mixfleet").addHandler(Warnings(channel))

    def live_while_the_driver_does() -> None:
        beat(channel)
        os._exit(0)  # the main thread may be stuck in a collective

    Thread(target=live_while_the_driver_does, daemon=True).start()
    serve(channel, on_loaded=collect_seldom)
    os._exit(0)  # an orderly exit would wait for peers that may be gone


if __name__ == "__main__":
    main()
