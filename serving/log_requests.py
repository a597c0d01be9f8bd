"""Asks the taxi model about some trips, and logs each request for `tfx-convoy judge`.

python serving/log_requests.py http://127.0.0.1:8501 requests.jsonl
"""

import csv
import json
import sys
import urllib.request
import uuid
from pathlib import Path
from typing import IO, Any


def predict(model_url: str, features: dict[str, Any], log: IO[str]) -> tuple[str, Any]:
    """Keep the id with the case, so that its label can name it later."""
    request_id = uuid.uuid4().hex
    print(json.dumps({"request_id": request_id, **features}), file=log, flush=True)
    body = {"signature_name": "serving_features", "instances": [features]}
    url = f"{model_url}/labels/stable:predict"
    with urllib.request.urlopen(url, json.dumps(body).encode(), timeout=10) as answer:
        return request_id, json.load(answer)["predictions"][0]


def typed(cell: str, dtype: str) -> Any:
    if dtype == "DT_STRING":
        return cell
    return float(cell or "nan") if dtype == "DT_FLOAT" else int(cell or -(1 << 63))


if __name__ == "__main__":
    model = f"{sys.argv[1]}/v1/models/taxi"
    with urllib.request.urlopen(f"{model}/labels/stable/metadata", timeout=10) as described:
        signatures = json.load(described)["metadata"]["signature_def"]["signature_def"]
    inputs = signatures["serving_features"]["inputs"]
    trips = Path(__file__).with_name("trips.csv").read_text().splitlines()
    with open(sys.argv[2], "a") as file:
        for trip in csv.DictReader(trips):
            given = {name: typed(trip[name], info["dtype"]) for name, info in inputs.items()}
            print(*predict(model, given, file))
