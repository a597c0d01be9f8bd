import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from tests.safety.scripts import Script
from tests.support.modules import write_module
from tests.support.runs import MODELS, Run, cli
from tfx_convoy.run.diagnosis import bottleneck
from tfx_convoy.run.status import Status

# SLOW says where each rank sleeps, and for how long. The model notes the ids that it sees.
MODULE = """
    import json, os, time
    import faults

    SPEC["id"] = tf.io.FixedLenFeature([], tf.int64)
    SLOW = {slow!r}

    def passing(place, features):
        def visit(ids):
            time.sleep(SLOW.get((place, faults.RANK), 0))
            if place == "model":
                with open(faults.FOLDER / f"seen-{{faults.RANK}}", "a") as log:
                    print(ids.tolist(), file=log)
            return ids
        if tf.executing_eagerly() or "serve" in tf.compat.v1.get_default_graph().name:
            return features["x"]
        ids = tf.numpy_function(visit, [features["id"]], tf.int64)
        return features["x"] + 0 * tf.cast(tf.reduce_sum(ids), tf.float32)

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1, "sigmoid")
        def call(self, features, training=False):
            return self.dense(passing("model", features) if training else features["x"])

    inputs_fn = lambda features: features | {{"x": passing("input", features)}}
    model_fn = lambda _: compiled(Net(), metrics=[keras.metrics.AUC(name="<b>auc")])
"""


def planted(folder, data, slow, **options):
    module = write_module(folder, MODULE.format(slow=slow))
    shutil.copy(MODELS / "faults.py", folder)
    run = Run(folder, data, module=module, steps=40, **options)
    run.train()
    return run


@pytest.fixture(scope="module")
def slow_worker(tmp_path_factory, data):
    options = {"audit_steps": "1-36", "profile_steps": "5-7", "eval_every_steps": 20}
    return planted(tmp_path_factory.mktemp("slow"), data, {("model", 1): 0.08}, **options)


def test_a_slow_input_is_named(tmp_path, data):
    run = planted(tmp_path, data, {("input", rank): 0.08 for rank in (0, 1)}, eval=None)
    assert re.search(r"bottleneck +input wait.* The input starves the devices", run.output)
    assert run.status()["straggler"] is None


def test_a_run_that_is_mostly_start_up_gets_no_advice():
    def verdict(seconds):
        spent = {"start-up": 6, "training": seconds}
        return bottleneck(Status(total_steps=1, seconds=spent, rank_seconds=[{"compute": 1}]))

    assert verdict(0.3).startswith("none. A run this short")
    assert verdict(30).startswith("compute.")


def test_a_slow_worker_is_named(slow_worker):
    assert re.search(r"straggler +rank 1 computes .* times as long", slow_worker.output)
    status = slow_worker.status()
    assert sum(status["seconds"].values()) == pytest.approx(status["elapsed_seconds"], rel=0.02)
    fast, slow = status["rank_seconds"]
    assert min(fast["exchange"], slow["compute"]) > 5 * (slow["input"] + fast["input"])


def test_every_activity_is_counted(killed):
    seconds = killed.status()["seconds"]
    assert {"start-up", "recovery", "saving", "evaluation", "export", "compute"} <= seconds.keys()


def test_the_audit_shows_what_the_model_itself_saw(slow_worker):
    lines = cli("audit", slow_worker.dir, "--step", 2, "--step", 36).splitlines()
    first_id = {"train-0.gz": -1, "train-1": 189}
    seen = (
        (slow_worker.plan / "seen-1").read_text().splitlines()
    )  # A Python function gets all rows.
    for first, step in ((1, 2), (4, 36)):
        places = re.findall(r"(\S+):(\d+)", " ".join(lines[first : first + 2]))
        assert [first_id[file] + int(n) for file, n in places] == json.loads(seen[step - 1])
    assert lines[6:] == [
        "epoch 1: each of the 250 records came once",
        "epoch 2: each of the 250 records came once",
        "epoch 3: 40 of 250 records audited, none twice",
    ]
    assert "step 37 was not audited" in cli("audit", slow_worker.dir, "--step", 37, expect=2)


def test_the_audit_would_show_a_record_that_came_twice(slow_worker, tmp_path):
    copy = shutil.copytree(slow_worker.dir, tmp_path / "run")
    first, second = (copy / f"logs/term-1-audit-{replica}.jsonl" for replica in (0, 1))
    repeated = json.loads(first.read_text().splitlines()[0])
    with second.open("a") as log:
        print(json.dumps(repeated | {"replica": 1, "ids": repeated["ids"][:7]}), file=log)
    assert "epoch 1: 7 records came MORE THAN ONCE" in cli("audit", copy)


def test_the_profile_holds_just_the_steps_asked_for(slow_worker):
    (file,) = slow_worker.dir.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    names = [
        plane.event_metadata[event.metadata_id].name
        for plane in xplane_pb2.XSpace.FromString(file.read_bytes()).planes
        for line in plane.lines
        for event in line.events
    ]
    assert names.count("IteratorGetNextOp::DoCompute") == 3


@pytest.fixture(scope="module")
def killed(tmp_path_factory, data):
    fault = {"at": "step", "step": 75, "do": "kill"}
    run = Run(tmp_path_factory.mktemp("killed"), data, [fault], no_shared_memory=True)
    run.train()
    return run


def test_sockets_give_the_same_bits_as_shared_memory(killed, undisturbed):
    assert killed.model_bits() == undisturbed.model_bits()


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(Path(cli("report", run.dir).strip()).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.texts.append(text)


def test_the_report_has_the_curves_the_faults_and_each_rank(killed):
    page = Page(killed)
    titles = {"loss", "accuracy", "examples a second", "timeline", "Where the time went", "Ranks"}
    assert titles | {"saved step 60", "rank 0 was killed by SIGKILL"} <= set(page.texts)
    assert not {"script", "link", "img"} & set(page.tags)
    assert not {"src", "href"} & page.attributes


def test_a_users_text_stays_text_in_the_report(slow_worker):
    assert "<b>auc" in Page(slow_worker).texts


SLOW_PROGRAM = """
    def pause(place, seconds):
        time.sleep(seconds * (place == sys.argv[1]))

    class Rows(keras.utils.PyDataset):
        def __init__(self, place):
            super().__init__()
            self.place = place
        def __len__(self):
            return 10
        def __getitem__(self, number):
            pause(self.place, 0.2)
            return np.ones((8, 4), "float32"), np.ones((8, 1), "float32")

    hook = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: pause("callbacks", 1))
    held_out = Rows("evaluation") if sys.argv[1] == "evaluation" else None
    dense().fit(Rows("input wait"), epochs=4, callbacks=[hook], validation_data=held_out, verbose=0)
    pause("outside fit", 4)
"""


@pytest.mark.parametrize(
    "place",
    [
        "callbacks",
        *(pytest.param(x, marks=pytest.mark.soak) for x in ("evaluation", "outside fit")),
        "input wait",
    ],
)
def test_a_program_is_told_the_true_cause_and_only_what_it_can_change(tmp_path, place):
    run = Script(tmp_path, SLOW_PROGRAM, place, checkpoint_every_steps=100)
    run.train()
    assert re.search(rf"bottleneck +{place}", run.output)
    assert not re.search("--eval|inputs_fn|--global-batch", run.output)
    assert ("evaluation" in run.status()["seconds"]) == (place == "evaluation")
    assert any(text.startswith(place) for text in Page(run).texts)
