"""Redis keys as JSON and back. Unlike DUMP's bytes, this form suits any server and release."""

import base64


def dump(client, prefix):
    """Every key under `prefix`, named without it."""
    stored = {}
    for key in sorted(client.scan_iter(f"{prefix}:*")):
        kind = client.type(key).decode()
        content = _READERS[kind](client, key)
        stored[key.decode().removeprefix(prefix)] = {"type": kind, "content": content}
    return stored


def restore(client, prefix, stored):
    for name, key in stored.items():
        _WRITERS[key["type"]](client, prefix + name, key["content"])


def _text(data):
    """Printable ASCII as it is, so that the file can be read."""
    if data.isascii() and data.decode().isprintable():
        return data.decode()
    return {"base64": base64.b64encode(data).decode()}


def _bytes(text):
    return text.encode() if isinstance(text, str) else base64.b64decode(text["base64"])


def _texts(fields):
    return {name.decode(): _text(value) for name, value in sorted(fields.items())}


def _fields(texts):
    return {name: _bytes(text) for name, text in texts.items()}


def _read_stream(client, key):
    groups = {}
    for group in client.xinfo_groups(key):
        pending = client.xpending_range(key, group["name"], "-", "+", 1000)
        groups[group["name"].decode()] = {
            "last_delivered": group["last-delivered-id"].decode(),
            "pending": {each["message_id"].decode(): each["consumer"].decode() for each in pending},
        }
    entries = {entry.decode(): _texts(fields) for entry, fields in client.xrange(key)}
    return {"entries": entries, "groups": groups}


def _write_stream(client, key, content):
    for entry, texts in content["entries"].items():
        client.xadd(key, _fields(texts), entry)
    for name, group in content["groups"].items():
        client.xgroup_create(key, name, group["last_delivered"], mkstream=True)
        for entry, consumer in group["pending"].items():
            client.xclaim(key, name, consumer, 0, [entry], force=True)


_READERS = {
    "string": lambda client, key: _text(client.get(key)),
    "hash": lambda client, key: _texts(client.hgetall(key)),
    "set": lambda client, key: [*map(_text, sorted(client.smembers(key)))],
    "zset": lambda client, key: [
        [_text(member), score] for member, score in client.zrange(key, 0, -1, withscores=True)
    ],
    "stream": _read_stream,
}
_WRITERS = {
    "string": lambda client, key, text: client.set(key, _bytes(text)),
    "hash": lambda client, key, texts: client.hset(key, mapping=_fields(texts)),
    "set": lambda client, key, texts: client.sadd(key, *map(_bytes, texts)),
    "zset": lambda client, key, pairs: client.zadd(key, {_bytes(m): score for m, score in pairs}),
    "stream": _write_stream,
}
