"""Times one card. Its arguments are the folder that holds the job, and the card's index."""

import os
import sys
from pathlib import Path

import msgspec

from mixfleet.executor.tools.probe.timing.job import TimingJob, answer_file, job_file


def main() -> None:
    folder, index = Path(sys.argv[1]), int(sys.argv[2])
    job = msgspec.json.decode(job_file(folder).read_bytes(), type=TimingJob)
    if job.cores[index]:
        os.sched_setaffinity(0, job.cores[index])  # before torch starts its threads
    from mixfleet.executor.tools.probe.timing.card import time_card

    answer_file(folder, index).write_bytes(msgspec.json.encode(time_card(job, folder, index)))
    os._exit(0)  # an orderly exit would wait for peers that may be gone


if __name__ == "__main__":
    main()
