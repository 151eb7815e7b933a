"""Settings of the whole process, for one that is there to aggregate."""

import gc

from runfold.core.limits import MIB

_YOUNG_OBJECTS = 200_000
_LARGEST_REUSED_BYTES = 31 * MIB  # glibc learns nothing from a block past 32 MiB.


def tune_process() -> None:
    # By default, a seventh of a large run's time goes to collections that find nothing.
    gc.set_threshold(_YOUNG_OBJECTS, 1, 1)
    # glibc gives free memory back past twice the largest block that it has seen freed: mallopt(3).
    # Unless it sees a large one, each batch faults its pages in anew, which can triple its cost.
    bytes(_LARGEST_REUSED_BYTES)
