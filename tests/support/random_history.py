"""A random life of a run, start by start, played into a simulation."""

from support.naive_restarts import Life, TrueStart

STEP_S = 7


class RandomHistory:
    """Each start depends on the state that those before it left: checkpoints, stragglers, ids."""

    def __init__(self, sim, rng, after_each):
        self.sim, self.rng, self.after_each = sim, rng, after_each
        self.starts = []
        self.checkpoints = [-1]
        self.jobs = 0
        self.zombie = None  # A killed start's rank that has one more flush in it.
        self.lacked_a_rank = False
        self.killed_at = 0
        self.value = 0
        self.may_go_back = False  # Snapshots may yet come for an iteration that is published.

    def play(self, count):
        for _ in range(count):
            self._start()
            self._pass(self.rng.choice([0.5, 16, 1000, 4000] if not self.zombie else [0.5]))

    def _pass(self, seconds):
        self.after_each()
        self.sim.skip(seconds)
        self.after_each(tend=True)

    def _start(self):
        rng = self.rng
        script = rng.choice(["train"] * 4 + ["eval"])
        size = rng.choice([None, 1, 2, 2, 3] if script == "train" else [None, 1])
        start, count = TrueStart(script, size), rng.choice([0, 1, 2, 3, 4, 6])
        # Where the last start lacked a rank, only work side by side shows whose the next one is.
        is_plain = self.lacked_a_rank or self.zombie
        count = max(count, 1) if is_plain else count
        resume_from, iterations = self._plan(script, count)
        oddity = rng.choice([None, None, "late", "absent", "comeback", "disagree", "guests"])
        if is_plain or count < 2 or (oddity != "guests" and (size or 1) < 2):
            oddity = None
        # Actors follow a killed start for as long as it seems alive, unless a resume replaces it.
        if oddity == "guests" and resume_from is None and self.sim.now < self.killed_at + 15:
            oddity = None
        self.may_go_back = True
        self.starts.append(start)
        self.jobs += rng.random() < 0.5
        job = rng.choice([None, f"job-{self.jobs}"])
        ranks = rng.sample(range(size or 1), size or 1)
        odd_rank = ranks.pop() if oddity in ("late", "absent") else ranks[-1]
        team = {}
        for rank in ranks:
            said = resume_from
            if oddity == "disagree" and rank == odd_rank and resume_from is not None:
                said = rng.choice([None, -1, resume_from - 1 if resume_from >= 0 else 2])
            team[rank] = self._join(start, rank, job, said)
            if self.zombie:
                self._flush(*self.zombie)
                self.zombie[1][0].die()
                self.zombie = None
        actor = self.sim.guest() if oddity == "guests" else None
        odd_step = rng.randrange(1, count) if oddity else None
        for step, iteration in enumerate(iterations):
            self._pass(STEP_S)
            if step == odd_step and oddity == "comeback":
                team[odd_rank][0].die()
                said = rng.choice([None, -1, iterations[0]])
                other_job = rng.choice([job, None, "elsewhere"])
                team[odd_rank] = self._join(start, odd_rank, other_job, said, came_back=True)
                self.sim.skip(0.1)  # A clock's error is known only to within a snapshot's delay.
            if step == odd_step and oddity == "late":
                team[odd_rank] = self._join(start, odd_rank, job, resume_from)
            if step == odd_step and oddity in ("comeback", "late"):
                for earlier in iterations[rng.randrange(1, step + 1) : step]:
                    self._flush(script, team[odd_rank], earlier)
            if actor:
                actor.flush(episodes=step + 1)
                start.guests.append((iteration, {"episodes": step + 1}))
            for member in team.values():
                self._flush(script, member, iteration)
            self.may_go_back = oddity not in (None, "absent")
            self.checkpoints += [iteration] * (script == "train")
        if actor:
            self.sim.guest().flush(iterations[0], score=self.value)
            start.guests.append((iterations[0], {"score": self.value}))
        self.lacked_a_rank = oddity == "absent"
        if actor and rng.random() < 0.5:
            actor.close()
            actor = None
        self._end(script, team, iterations)
        if actor and not self.zombie:  # It outlives the workers, and nobody starts for a while.
            actor.flush(episodes=100)
            start.guests.append((iterations[-1], {"episodes": 100}))
            rng.choice([actor.close, actor.die])()
            for _ in range(2):
                self._pass(40)
        self.may_go_back = False

    def _plan(self, script, count):
        rng = self.rng
        checkpoint = rng.choice([self.checkpoints[-1], rng.choice(self.checkpoints)])
        stride = rng.choice([1, 1, 1, 3])
        resume_from, first = rng.choice(
            [
                (checkpoint, checkpoint + stride),
                (checkpoint, checkpoint + stride),
                (checkpoint, max(checkpoint, 0)),  # It logs the checkpoint's iteration again.
                (checkpoint + 2, checkpoint + 3),  # The checkpoint's last flushes were lost.
                (-1, 0),
                (1000, 1001),
                (None, 0),
                (None, checkpoint + 1),
            ]
            if script == "train"
            else [(None, max(checkpoint, 0)), (None, checkpoint + 1)]
        )
        return resume_from, list(range(first, first + count * stride, stride))

    def _join(self, start, rank, job, resume_from, came_back=False):
        rng, sim = self.rng, self.sim
        header = {"resume_from": resume_from, "clock_error_s": rng.choice([0] * 6 + [3600, -3600])}
        header["launch"] = job and f"{job}/0/{rng.randrange(2)}"
        sender = sim.join(rank, start.size, **header) if start.size else sim.lone(**header)
        start.lives.append(Life(sender.header["worker"], sim.now, resume_from, came_back))
        self.after_each()
        return sender, start.lives[-1]

    def _flush(self, script, member, iteration):
        sender, life = member
        self.value += 1
        values = {"v": self.value, "steps": self.value, "tokens": 1}
        if script == "eval":
            values = {"accuracy": self.value, "f1": 1, "recall": 1, "tokens": 100}
        life.flushes.append((iteration, self.sim.now, values))
        sender.flush(iteration, **values | ({"v": ("mean", self.value)} if "v" in values else {}))
        self.after_each()

    def _end(self, script, team, iterations):
        ending = self.rng.choice(["close", "close", "kill", "kill", "zombie"])
        if ending == "zombie" and len(team) > 1 and iterations and not self.lacked_a_rank:
            self.zombie = script, team.pop(self.rng.choice(list(team))), iterations[-1] + 1
        if ending != "close":
            self.killed_at = self.sim.now
        for sender, life in team.values():
            life.closed = ending == "close"
            sender.close() if life.closed else sender.die()
