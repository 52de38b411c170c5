"""Pairs the rows of a new job with the results of earlier ones, in a temporary database on disk.

A row takes a result that has its digest, and by preference one with its key, since that is what a fresh run
would give it. Failing that, a row that is not sampled takes any result for its prompt. A sampled row without
a `--key` takes one that no other row has, so it keeps its samples when it moves. Equal prompts then never
share samples: a row that is left generates from its own key, and a result with that key would have been its.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby, repeat

import numpy as np

from batchgen.job.row_identity import UNKNOWN, RowIdentity

# What `pairs` gives for each row.
PAIR = np.dtype([(name, np.int64) for name in ("place", "row", "kind", "max_tokens", "n")])
_PLACE_BITS = 24  # An old row's id is its shard's number and its place in that shard.

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE old (id INTEGER PRIMARY KEY, digest BLOB, key INT, tokens INT, has_same_samples INT);
    CREATE TABLE new (
        row INTEGER PRIMARY KEY, digest BLOB, key INT, max_tokens INT, n INT,
        is_sampled INT, kind INT, old INT
    );
    CREATE TABLE taken (digest BLOB, key INT);
    CREATE TABLE moved (row INTEGER PRIMARY KEY, old INT);
"""
_SAME_KEY = """
    CREATE INDEX by_digest ON old (digest, key, tokens, has_same_samples);
    UPDATE new SET old = (
        SELECT id FROM old
        WHERE digest = new.digest AND key = new.key AND (has_same_samples OR NOT new.is_sampled)
        ORDER BY tokens DESC LIMIT 1
    );
    UPDATE new SET old = (SELECT id FROM old WHERE digest = new.digest) WHERE old IS NULL AND NOT is_sampled;
"""
# The k-th row of a prompt that has no result yet takes the k-th result that is free.
_MOVED = """
    CREATE TABLE wanting AS
        SELECT row, digest, row_number() OVER (PARTITION BY digest ORDER BY row) AS rank
        FROM new WHERE old IS NULL AND is_sampled;
    CREATE INDEX by_rank ON wanting (digest, rank);
    INSERT INTO taken
        SELECT digest, key FROM new WHERE old IS NOT NULL AND digest IN (SELECT digest FROM wanting);
    CREATE INDEX by_key ON taken (digest, key);
    INSERT INTO moved
        SELECT wanting.row, free.id FROM (
            SELECT digest, id, row_number() OVER (PARTITION BY digest ORDER BY key) AS rank FROM (
                SELECT digest, key, id, max(tokens) FROM old
                WHERE has_same_samples AND digest IN (SELECT digest FROM wanting)
                    AND NOT EXISTS (SELECT 1 FROM taken WHERE digest = old.digest AND key = old.key)
                GROUP BY digest, key
            )
        ) AS free CROSS JOIN wanting USING (digest, rank);
    UPDATE new SET old = (SELECT old FROM moved WHERE row = new.row) WHERE row IN (SELECT row FROM moved);
"""


class Matching:
    """Collects the old rows and the new ones, and then pairs them. Its memory does not grow with either."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # SQLite makes a file for it, and unlinks that at once.
        self._database.executescript(_TABLES)

    def add_old(self, shard: int, provenance: np.ndarray, tokens: np.ndarray, has_same_samples: bool) -> None:
        """Add the rows of a shard. Of two results for one key, the one with more `tokens` is preferred."""
        ids = range(shard << _PLACE_BITS, (shard + 1) << _PLACE_BITS)
        columns = (each.tolist() for each in (provenance["digest"], provenance["key"], tokens))
        rows = zip(ids, *columns, repeat(int(has_same_samples)), strict=False)
        self._database.executemany("INSERT INTO old VALUES (?, ?, ?, ?, ?)", rows)

    def add_taken(self, provenance: np.ndarray) -> None:
        """Add rows that the new job already has, so that no other row gets their samples."""
        self._database.executemany("INSERT INTO taken VALUES (?, ?)", provenance[["digest", "key"]].tolist())

    def add_new(self, rows: Iterable[tuple[int, RowIdentity, bool, int]]) -> None:
        """Add rows that need a result: each one's index, identity, whether it is sampled, and its kind."""
        values = ((row, *own, *others) for row, own, *others in rows if own.digest != UNKNOWN)
        self._database.executemany("INSERT INTO new VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", values)

    def pairs(self, span: range, samples_may_move: bool) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each shard's number, and a `PAIR` for each row of `span` that takes one of its results."""
        self._database.executescript(_SAME_KEY + (_MOVED if samples_may_move else ""))
        found = self._database.execute(
            "SELECT old, row, kind, max_tokens, n FROM new "
            "WHERE old IS NOT NULL AND row >= ? AND row < ? ORDER BY old",
            (span.start, span.stop),
        )
        while len(pairs := np.array(found.fetchmany(16_384), PAIR)):
            for shard, group in groupby((pairs["place"] >> _PLACE_BITS).tolist()):
                own, pairs = np.split(pairs, [len(list(group))])
                own["place"] &= (1 << _PLACE_BITS) - 1
                yield shard, own

    def close(self) -> None:
        self._database.close()
