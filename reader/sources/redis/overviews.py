"""Many runs' overviews, in a few round trips."""

from collections.abc import Iterator, Sequence
from itertools import islice

from runfold.config.redis.client import Server
from runfold.config.settings import Settings
from runfold.core.stored.keys import RunKeys
from runfold.reader.sources.overview import Overview, overview_of
from runfold.reader.sources.records import META_FIELDS, run_meta
from runfold.reader.sources.redis.health import HEALTH_REPLIES, ask_for_health, health_from

_PAGE = 100


def read_overviews(
    server: Server, settings: Settings, names: Sequence[str]
) -> Iterator[tuple[str, Overview | ValueError]]:
    for start in range(0, len(names), _PAGE):
        page = [RunKeys(settings.prefix, name) for name in names[start : start + _PAGE]]
        pipe = server.client.pipeline(transaction=False)
        for keys in page:
            # `meta` before `latest`, which then has every key that its extremes have.
            pipe.hgetall(keys.meta).hgetall(keys.current.latest).hgetall(keys.edits)
            ask_for_health(pipe, keys)
        replies, now = iter(pipe.execute()), server.time(page[0].meta)
        for keys in page:
            fields, latest, edits, *own = islice(replies, 3 + HEALTH_REPLIES)
            try:
                meta = run_meta(*(fields.get(name.encode()) for name in META_FIELDS))
                health = health_from(keys.run, own, now, settings.silence_s)
                yield keys.run, overview_of(health, meta, fields, latest, edits)
            except ValueError as error:
                yield keys.run, error
