"""Score raw taxi trips with the newest pushed model, through the loader that TF Serving uses.

python serving/score_trips.py runs/taxi/serving
"""

import sys
import tempfile
from pathlib import Path

from tfx_convoy.supervisor import terminal

AIRPORT_RIDE: dict[str, float | int | str] = {
    "fare": 38.5,
    "trip_miles": 17.2,
    "trip_seconds": 2100,
    "trip_start_hour": 18,
    "trip_start_day": 5,
    "pickup_community_area": 76,
    "dropoff_community_area": 8,
}
TRIPS = [AIRPORT_RIDE | {"payment_type": payment} for payment in ("Credit Card", "Cash")]


def score(model_dir: Path) -> list[float]:
    import tensorflow as tf

    from tfx_convoy.serving.session import SessionModel

    requests = []
    for trip in TRIPS:
        example = tf.train.Example()
        for name, value in trip.items():
            feature = example.features.feature[name]
            if isinstance(value, str):
                feature.bytes_list.value.append(value.encode())
            elif isinstance(value, int):
                feature.int64_list.value.append(value)
            else:
                feature.float_list.value.append(value)
        requests.append(example.SerializeToString())
    with SessionModel(model_dir) as model:
        return [float(row[0]) for row in model.predict(requests)["outputs"]]


def main() -> None:
    base = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/taxi/serving")
    versions = [folder for folder in base.glob("*") if folder.name.isdecimal()]
    if not versions:
        sys.exit(f"{base} holds no pushed model; run the taxi pipeline first")
    newest = max(versions, key=lambda folder: int(folder.name))
    with tempfile.TemporaryFile() as noise, terminal.noise_diverted() as divert_to:
        divert_to(noise)
        chances = score(newest)
    for trip, chance in zip(TRIPS, chances, strict=True):
        print(f"${trip['fare']:.2f} by {trip['payment_type']}: chance of a big tip {chance:.3f}")


if __name__ == "__main__":
    main()
