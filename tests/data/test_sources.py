"""A new kind of data file takes one class, as docs/architecture.md says."""

import json

from tests.support.modules import write_module
from tests.support.runs import Run

JSON_LINES = """
    import json
    from tfx_convoy import storage
    from tfx_convoy.data.sources import registry

    class JsonLines:
        record_name = "a line of JSON"
        def claims(self, url):
            return url.endswith(".jsonl")
        def read(self, url, tap=lambda _: None):
            tap(content := storage.Store(url).read(""))
            return iter(content.splitlines())
        def keys_in(self, record):
            return set(json.loads(record))
        def parse(self, records, spec):
            def columns(lines):
                rows = [json.loads(line) for line in lines]
                return [tf.constant([r[key] for r in rows], f.dtype) for key, f in spec.items()]
            parsed = tf.numpy_function(columns, [records], [f.dtype for f in spec.values()])
            pairs = zip(spec.items(), tf.nest.flatten(parsed))
            return {key: tf.reshape(t, [-1, *f.shape]) for (key, f), t in pairs}
        def as_example(self, record, keys):
            x = {"float_list": {"value": json.loads(record)["x"]}}
            return tf.train.Example(features={"feature": {"x": x}}).SerializeToString()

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
