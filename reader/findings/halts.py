"""`failed`, `hung` and `silent` together, since one of them often explains another. Pure."""

from runfold.reader.findings.failed import find_failed, of_lost_peers
from runfold.reader.findings.finding import Finding
from runfold.reader.findings.hung import SHORTEST_HANG_S, find_hung
from runfold.reader.findings.silent import find_silent
from runfold.reader.findings.situation import Situation


def find_halts(situation: Situation) -> list[Finding]:
    hung, members = find_hung(situation), situation.members
    # A job that was killed because it hung has gone silent for that reason alone.
    is_over = bool(hung) and all(each.state != "live" for each in members)
    stuck = (each for each in members if each.report and each.report.idle_s >= SHORTEST_HANG_S / 2)
    explained = {each.worker for each in stuck} if is_over else set()
    found = [*find_failed(situation), *hung, *find_silent(situation, explained)]
    return found or of_lost_peers(situation)
