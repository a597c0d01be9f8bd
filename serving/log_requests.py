"""Asks the taxi model about some trips, and logs each request for `tfx-convoy judge`.

python serving/log_requests.py http://127.0.0.1:8501 requests.jsonl
"""

import csv
import json
import math
import sys
import urllib.request
import uuid
from pathlib import Path
from typing import IO, Any

TYPES = {"DT_STRING": str, "DT_FLOAT": float, "DT_INT64": int}
NO_VALUE = {str: "", float: math.nan, int: -(1 << 63)}  # since a REST request needs every input


def ask(url: str, body: Any = None) -> Any:
    with urllib.request.urlopen(url, body and json.dumps(body).encode(), timeout=10) as answer:
        return json.load(answer)


def predict(url: str, types: dict[str, type], features: dict[str, Any], log: IO[str]) -> str:
    """Keep the id with the case, so that its label can name it later."""
    request_id = uuid.uuid4().hex
    print(json.dumps({"request_id": request_id, **features}), file=log, flush=True)
    row = {name: features.get(name, NO_VALUE[kind]) for name, kind in types.items()}
    answer = ask(f"{url}:predict", {"signature_name": "serving_features", "instances": [row]})
    return f"{request_id} {answer['predictions'][0]}"


if __name__ == "__main__":
    stable = f"{sys.argv[1]}/v1/models/taxi/labels/stable"
    signatures = ask(f"{stable}/metadata")["metadata"]["signature_def"]["signature_def"]
    inputs = {
        n: TYPES[each["dtype"]] for n, each in signatures["serving_features"]["inputs"].items()
    }
    trips = Path(__file__).with_name("trips.csv").read_text().splitlines()
    with open(sys.argv[2], "a") as file:
        for trip in csv.DictReader(trips):
            given = {name: kind(trip[name]) for name, kind in inputs.items() if trip[name]}
            print(predict(stable, inputs, given, file))
