"""A new kind of data file takes one class, as docs/architecture.md says."""

import json

from tests.support.modules import write_module
from tests.support.runs import Run

JSON_LINES = """
    import json
    from tfx_convoy import storage
    from tfx_convoy.data.sources import base, registry

    class JsonLines(base.RecordSource):
        name = "jsonl"
        def claims(self, url):
            return url.endswith(".jsonl")
        def read(self, url, wanted, tap):
            tap(content := storage.Store(url).read(""))
            for row in map(json.loads, content.splitlines()):
                x, label = {"value": row["x"]}, {"value": [row["label"]]}
                feature = {"x": {"float_list": x}, "label": {"int64_list": label}}
                yield [tf.train.Example(features={"feature": feature}).SerializeToString()]

    registry.SOURCES.insert(0, JsonLines())
"""


def test_json_lines_train_the_model_that_the_same_tfrecords_do(data, tmp_path):
    lines = [json.dumps({"x": list(row["x"]), "label": row["label"]}) for row in data.train[190:]]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    module, bits = write_module(tmp_path, JSON_LINES), set()
    for name, file in (("a", tmp_path / "rows.jsonl"), ("b", data.folder / "train-1")):
        run = Run(tmp_path / name, data, module=module, train=file, eval=file, steps=9, workers=1)
        run.train()
        bits.add((run.model_bits(), run.status()["metrics"]["loss"]))
    assert len(bits) == 1
