"""Writes a generated log of what users watched, as a warehouse exports one: Parquet, by day.

Each user and each film has a taste vector that the files do not show. Users watch films that lie
close to their own, and like those more often.
"""

from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

USERS, FILMS, TASTES = 400, 300, 4
DAYS, VIEWS_A_DAY = 3, 6000
FIRST_DAY = date(2026, 1, 1)


def affinities() -> np.ndarray:
    """For each user and film. Ids start at 1, so user 1 has row 0."""
    chance = np.random.default_rng(0)
    return chance.normal(size=(USERS, TASTES)) @ chance.normal(size=(TASTES, FILMS))


def write_views(folder: Path) -> None:
    chance, affinity = np.random.default_rng(1), affinities()
    watched: list[list[int]] = [[] for _ in range(USERS)]
    for day in (FIRST_DAY + timedelta(days) for days in range(DAYS)):
        users = chance.integers(USERS, size=VIEWS_A_DAY)
        films = np.argmax(affinity[users] + chance.gumbel(size=(VIEWS_A_DAY, FILMS)), axis=1)
        on_tv = chance.random(VIEWS_A_DAY) < 0.4
        joy = affinity[users, films] - 4 + chance.normal(size=VIEWS_A_DAY)
        histories = []
        for user, film in zip(users, films, strict=True):
            histories.append(watched[user][-8:])
            watched[user].append(film + 1)
        devices = pa.array(np.where(on_tv, "tv", "phone"), mask=chance.random(VIEWS_A_DAY) < 0.1)
        midnight = datetime.combine(day, datetime.min.time())
        views = {
            "time": [midnight + timedelta(seconds=14 * view) for view in range(VIEWS_A_DAY)],
            "user": users + 1,
            "history": pa.array(histories, pa.list_(pa.int64())),
            "device": devices.dictionary_encode(),
            "film": films + 1,
            "liked": joy > 0,
            "hours": np.clip(0.8 + 0.15 * joy + 0.5 * on_tv, 0, 3),
        }
        (partition := folder / f"day={day}").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(views), partition / "part-0.parquet")
