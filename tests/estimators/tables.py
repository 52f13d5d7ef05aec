"""A small table with every kind of column, for files that must keep opening."""

import numpy as np
import pandas as pd


def shops(rows, seed=0, is_plain=False):
    random = np.random.default_rng(seed)
    words = np.array(["quiet", "corner", "shop", "near", "station", "large", "windows", "new"])
    table = pd.DataFrame(
        {
            "area": np.where(np.arange(rows) % 7 == 1, np.nan, random.uniform(20, 90, rows)),
            "town": random.choice(["Ash", "Elm", None], rows),
            "opened": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(rows) * 9, "D"),
        }
    )
    y = table["area"].fillna(50) + 20 * (table["town"] == "Elm") + 5 * random.normal(size=rows)
    if not is_plain:
        table["opened"] = table["opened"].dt.strftime("%d.%m.%Y")
        table["rent"] = [f"{own:.2f} €".replace(".", ",") for own in random.uniform(1, 9, rows)]
        table["street"] = [f"street{n % 55}" for n in range(rows)]
        table["note"] = [" ".join(random.choice(words, 4)) for _ in range(rows)]
    return table, y
