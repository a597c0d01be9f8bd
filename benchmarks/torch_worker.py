"""One worker of PyTorch's DistributedDataParallel: gloo, a fused optimizer, the data in memory.

It runs in an environment of its own, which has no TensorFlow, and notes what peer_worker.py does.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn


class Tables(nn.Module):
    def __init__(self, rows, width, **options):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(n, width, **options) for n in rows)
        for table in self.tables:
            nn.init.uniform_(table.weight, -0.05, 0.05)

    def forward(self, ids):
        return torch.cat([table(ids[:, n]) for n, table in enumerate(self.tables)], 1)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def dense(*widths):
    return [nn.Linear(*widths), nn.ReLU()]


def layers_of(name, table_rows):
    """Those of workload.py."""
    match name:
        case "mlp":
            return [*dense(32, 64), nn.Linear(64, 10)]
        case "deep":
            blocks = ([*dense(128 if n else 32, 128), nn.LayerNorm(128)] for n in range(8))
            return [*(layer for block in blocks for layer in block), nn.Linear(128, 10)]
        case "cnn":
            images = [Apply(lambda x: x.permute(0, 3, 1, 2)), nn.Conv2d(1, 32, 3), nn.ReLU()]
            flat = Apply(lambda x: x.permute(0, 2, 3, 1).flatten(1))
            return [*images, flat, *dense(26 * 26 * 32, 128), nn.Linear(128, 10)]
        case "taxi":
            return [Tables(table_rows, 4), *dense(44, 32), nn.Dropout(0.2), nn.Linear(32, 2)]
        case "transformer":
            blocks = [nn.TransformerEncoderLayer(128, 4, 512, 0, batch_first=True) for _ in "ab"]
            return [
                *Tables([1000], 128).tables,
                *blocks,
                Apply(lambda x: x.mean(1)),
                nn.Linear(128, 10),
            ]
        case "ranker":
            top = [*dense(128, 256), *dense(256, 128), nn.Linear(128, 10)]
            return [Tables(table_rows, 32, sparse=True), *top]


def build(name, table_rows):
    model = nn.Sequential(*layers_of(name, table_rows))
    for layer in model.modules():  # as Keras does, so that the losses can be compared
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    weights = list(model.parameters())
    if name == "ranker":  # the fused one takes no sparse gradient
        return model, torch.optim.Adagrad(weights, 1e-3, initial_accumulator_value=0.1)
    if name != "taxi":
        return model, torch.optim.Adam(weights, 1e-3, eps=1e-7, fused=True)
    tables = {"params": weights[: len(table_rows)], "weight_decay": 2e-3}
    return model, torch.optim.Adam(
        [tables, {"params": weights[len(table_rows) :]}], 3e-3, fused=True
    )


def main(settings):
    torch.set_num_threads(1)
    rank, workers, batch = settings["rank"], settings["workers"], settings["batch"]
    torch.distributed.init_process_group(
        "gloo", init_method=f"tcp://{settings['chief']}", rank=rank, world_size=workers
    )
    columns, tables, folder = (
        np.load(settings["data"]),
        settings["tables"],
        Path(settings["folder"]),
    )
    x = np.stack([columns[key] for key in tables], 1) if tables else columns["x"]
    x, y = torch.tensor(x.astype("f") if x.dtype.kind == "f" else x), torch.tensor(columns["y"])
    model, optimizer = build(settings["name"], list(tables.values()))
    joined = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, bucket_cap_mb=settings["bucket_megabytes"]
    )
    starts = np.arange(rank * batch, len(y) - batch, workers * batch)
    for step, start in enumerate(np.random.default_rng(0).choice(starts, settings["steps"]), 1):
        optimizer.zero_grad()
        rows = slice(start, start + batch)
        nn.functional.cross_entropy(joined(x[rows]), y[rows]).backward()
        optimizer.step()
        if rank == 0 and step % settings["steps_per_call"] == 0:
            with (folder / "steps").open("a") as log:
                print(time.time(), step, file=log)
    if rank == 0:
        with torch.no_grad():
            first_file = slice(len(y) // 4)
            loss = nn.functional.cross_entropy(model.eval()(x[first_file]), y[first_file])
        (folder / "loss").write_text(json.dumps(float(loss)))
        (folder / "finished").touch()
    time.sleep(3600)  # a worker that left would make its peer fail


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
