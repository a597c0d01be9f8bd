"""Asks the two served models what a user should see next. It needs only Python's standard library.

    tfx-convoy serve runs/recommender/serving/ranker    # serves both, since they share a config
    python pipelines/recommender/recommend.py http://127.0.0.1:8501 7 12 250

After the server's address come the user, and then any films that they have just watched.
"""

import json
import sys
import urllib.error
import urllib.request
from typing import Any


def predict(server: str, model: str, signature: str, instances: list[Any]) -> list[Any]:
    url = f"{server}/v1/models/{model}/labels/stable:predict"
    body = json.dumps({"signature_name": signature, "instances": instances}).encode()
    try:
        with urllib.request.urlopen(url, body, timeout=10) as answer:
            return json.load(answer)["predictions"]
    except urllib.error.HTTPError as error:
        sys.exit(f"{url}: {error.read().decode().strip()}")
    except OSError as error:
        sys.exit(f"{url}: {error}")


def recommend(server: str, user: int, history: list[int]) -> list[tuple[int, float, float]]:
    """Films, best first, each with the chance of a like and the hours that it will be watched."""
    asked = {"user": user, "history": history or [0]}
    (films,) = predict(server, "retrieval", "candidates", [asked])
    views = [{"user": user, "film": film, "device": "tv"} for film in films]
    scores = predict(server, "ranker", "serving_features", views)
    rows = [(film, s["liked"][0], s["hours"][0]) for film, s in zip(films, scores, strict=True)]
    return sorted(rows, key=lambda row: -row[1] * row[2])


if __name__ == "__main__":
    if len(sys.argv) < 3 or not all(map(str.isdecimal, sys.argv[2:])):
        sys.exit(__doc__)
    user, *history = map(int, sys.argv[2:])
    for film, chance, hours in recommend(sys.argv[1], user, history)[:5]:
        print(f"film {film}: liked with a chance of {chance:.2f}, watched for {hours:.1f} hours")
