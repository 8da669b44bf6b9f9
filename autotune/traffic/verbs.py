"""What an operation does, going by its name: `ListObjects`, `_search`, `LPOP`, `DELETE FROM`."""

import re


def _set_of(text: str) -> frozenset[str]:
    return frozenset(text.split())


READING = _set_of(
    "count describe download exists fetch find get head info list lookup mget msearch query read "
    "retr retrieve scan scroll search select show stat"
)
CHANGING = _set_of(
    "add alter appe append commit create decr decrby del dele delete drop expire flush flushall "
    "flushdb hdel hincrby hmset hset incr incrby insert log lpush lrem ltrim merge mkd mset "
    "pub publish push put remove rename replace rmd rpush sadd save send set setex setnx srem "
    "stor store truncate unlink update upload upsert write xadd xdel xtrim zadd zrem"
)
CONSUMING = _set_of(
    "ack blmove blmpop blpop brpop brpoplpush bzpopmax bzpopmin claim consume dequeue getdel "
    "lease lmove lmpop lpop next poll pop pull receive recv reserve rpop rpoplpush spop sub "
    "subscribe take xack xautoclaim xclaim xreadgroup zpopmax zpopmin"
)
_QUALIFIERS = ("batch", "run")  # as in BatchGetItem and runQuery
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SQL_START = r"\s*(?:(?:--[^\n]*\n|/\*.*?\*/)\s*)*"
_SQL_READ = re.compile(
    rf"{_SQL_START}((select|with)\s.*\bfrom\s|(show|describe) \w+\W*$)", re.I | re.S
)
_SQL_CHANGE = re.compile(
    r"(insert\s+(\w+\s+){0,2}into|(replace|merge)\s+into|delete\s+from|update\s+\S+\s+set"
    r"|(create|drop|alter|truncate)\s+(\w+\s+){0,2}(table|database|schema|view|index))\b",
    re.I,
)


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def names_a_read(name: str) -> bool:
    """`GetItem` does. `get_or_create` and a run that is called `search-2` do not."""
    found = [word for word in words(name) if word not in _QUALIFIERS]
    if not found or found[0] not in READING or re.search(r"[-_]\d", name):
        return False
    return "or" not in found and "and" not in found


def is_reading_sql(text: str) -> bool:
    return bool(_SQL_READ.match(text)) and not is_changing_sql(text)


def is_changing_sql(text: str) -> bool:
    return bool(_SQL_CHANGE.search(text))
