"""The spool files that workers have left on this machine."""

import time
from pathlib import Path

from runfold.config.settings import Settings
from runfold.producer.delivery.spool import SUFFIX, Spool
from runfold.reader.findings.checkup import SpoolFile


def spools_left(settings: Settings) -> list[SpoolFile]:
    """Those whose process is gone."""
    left = []
    for path in spool_paths(settings):
        try:
            spool = Spool.adopt(path)
        except (BlockingIOError, FileNotFoundError):
            continue
        except (OSError, ValueError):
            left.append(SpoolFile(str(path), None))
        else:
            # An offline process touches its spool for as long as it lives.
            is_fresh = time.time() < spool.touched + settings.silence_s
            if not (spool.label.offline and is_fresh) or spool.is_left_behind(time.time()):
                left.append(SpoolFile(str(path), spool.label.run))
            spool.close()
    return left


def spool_paths(settings: Settings) -> list[Path]:
    return sorted(settings.spool_dir.glob(f"*{SUFFIX}"))
