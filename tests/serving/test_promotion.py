import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.data import example
from tests.support.runs import cli, wait_for
from tests.support.servers import free_port
from tests.support.serving import dummy_model, preview, push, save_model, warmup_expecting
from tfx_convoy.errors import ConvoyError, InputError, SupersededError
from tfx_convoy.serving import promotion
from tfx_convoy.serving.model_config import read_config
from tfx_convoy.serving.options import Promotion, Server
from tfx_convoy.serving.protocol.client import ModelSpec, connect
from tfx_convoy.serving.registry import Lineage, Registry
from tfx_convoy.storage import Store, lease, lock

FILES = 30
PUSH = """
import os, sys, time
from tfx_convoy.storage import Store
from tfx_convoy.serving import options, promotion

def slowly(*arguments, copy=Store.copy_from):
    copy(*arguments)
    os.write(1, b"copied\\n")  # whole, from any thread
    time.sleep(0.02)

Store.copy_from = slowly
promotion.push(*sys.argv[1:], options.Promotion(config_poll_seconds=0), print)
"""


def models(folder, count):
    return [dummy_model(folder / f"model-{number}") for number in range(count)]


def labels(base):
    return Registry(str(base)).labels()


def loaded(base):
    (entry,) = read_config(f"{base}/models.config").model_config_list.config
    return list(entry.model_version_policy.specific.versions)


def check_pushes_under_a_fast_poller(tmp_path, base):
    """TF Serving takes any numbered folder for a version, unless its config names them."""
    store, torn, polls, stop = Store(base), [], [], threading.Event()
    first, big, other = models(tmp_path, 3)
    for number in range(FILES):
        for model in (first, big, other):
            (model / f"variables/shard-{number}").write_bytes(os.urandom(1000))

    def poll():
        while not stop.is_set():
            named = {str(version) for version in loaded(base)}
            for name in filter(str.isdecimal, store.children("")):
                files = store.files(name)
                visible = store.is_local or name in named or "saved_model.pb" in files
                if visible and len(files) not in (0, FILES + 2):
                    torn.append((name, len(files)))
            polls.append(named)

    def push_and_kill(model):
        command = [sys.executable, "-c", PUSH, model, base]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert [process.stdout.readline() for _ in range(5)] == [b"copied\n"] * 5
            process.kill()
        while not store.is_local and store.files("") != (time.sleep(0.5) or store.files("")):
            pass  # the slow test server is still storing what was sent before the kill

    stable = push(first, base)
    with ThreadPoolExecutor() as pool:
        polling = pool.submit(poll)
        try:
            push_and_kill(other)
            push_and_kill(big)
            assert Registry(base).versions() == [stable] == loaded(base)
            version = push(big, base)
            assert push(big, base) == version > stable
        finally:
            stop.set()
        polling.result()
    assert len(polls) > 5
    assert torn == []
    assert [name for name in store.children("") if name.isdecimal()] == [str(stable), str(version)]
    assert store.files(str(version)) == Store(str(big)).files("")
    assert labels(base) == {"stable": version, "canary": version}


def test_a_version_appears_whole_on_a_file_system(tmp_path):
    check_pushes_under_a_fast_poller(tmp_path, str(tmp_path / "base"))


def test_a_version_is_served_only_whole_from_an_object_store(tmp_path, bucket):
    check_pushes_under_a_fast_poller(tmp_path, f"{bucket}/serving/taxi")


def test_pushes_at_the_same_moment_all_land_and_versions_only_rise(tmp_path):
    base, future = tmp_path / "base", 9_000_000_000
    dummy_model(base / str(future))
    with ThreadPoolExecutor() as pool:
        versions = sorted(pool.map(lambda model: push(model, base), models(tmp_path, 4)))
    assert versions == [future + 1, future + 2, future + 3, future + 4]
    assert Registry(str(base)).versions() == [future, *versions]
    assert loaded(base) == versions[-1:]


def test_canary_promote_and_roll_back(tmp_path):
    base, said = tmp_path / "base", []
    one, two, three, four = models(tmp_path, 4)
    first, second = push(one, base), push(two, base, label="canary")
    assert (labels(base), loaded(base)) == (
        {"stable": first, "canary": second},
        [first, second, second + 1],
    )
    assert f"Version {second} of base is stable and canary." in cli("promote", base)
    assert "no canary other than" in cli("promote", base, expect=2)

    push(three, base, label="canary")
    promotion.roll_back(str(base), "canary", None, print)
    fourth = push(four, base)
    cli("rollback", base)  # not to the third, which never was stable
    assert (labels(base), loaded(base)) == ({"stable": second, "canary": second}, [second])
    assert push(four, base, said) == fourth
    assert "was rolled back" in said[0]
    promotion.roll_back(str(base), "stable", None, print)
    assert "nothing to go back to" in cli("rollback", base, expect=2)

    listed = json.loads(cli("versions", base, "--json"))
    assert [each["labels"] for each in listed] == [["stable", "canary"], [], [], []]
    assert [each["rolled_back"] for each in listed] == [False, True, True, True]
    assert listed[0]["model"] == str(one)
    promotion.promote(str(base), fourth, "stable", None, print)
    assert f"{fourth} stable canary\n  pushed at" in cli("versions", base)
    with pytest.raises(InputError, match=f"no version 7, only {first}, "):
        promotion.promote(str(base), 7, "stable", None, print)


@pytest.mark.locked
def test_no_request_without_a_label_reaches_a_canary_and_no_canary_is_a_baseline(tmp_path):
    from tfx_convoy.components.baseline.executor import Driver

    base, answers, done = tmp_path / "base", set(), threading.Event()
    stable = push(save_model(tmp_path / "stable"), base)
    request = {"examples": np.array([example(x=np.ones(4))], object)}
    with preview(base / "models.config") as running, ThreadPoolExecutor() as pool:
        server = Server(address=running.addresses["grpc"])

        def ask(**choice):
            found = connect(server).predict(ModelSpec("base", **choice), "serving_default", request)
            return found["outputs"].item()

        def keep_asking():
            while not done.wait(0.01):
                answers.add(ask())

        asking = pool.submit(keep_asking)
        try:
            for scale in (2.0, 3.0):
                push(
                    save_model(tmp_path / str(scale), scale=scale),
                    base,
                    label="canary",
                    server=server,
                )
                assert ask(label="canary") == 4 * scale
            assert Driver(None).find({"serving_dir": str(base)}).split()[0] == str(stable)
            promotion.roll_back(str(base), "canary", server, print)
            push(save_model(tmp_path / "4", scale=4.0), base, label="canary", server=server)
        finally:
            done.set()
        asking.result()
        assert answers == {4}
        promotion.promote(str(base), None, "stable", server, print)
        wait_for(lambda: ask() == 16)
    assert [int(each.name) for each in sorted(base.glob("[0-9]*"))] == Registry(
        str(base)
    ).versions()


def test_a_rollback_during_a_night_keeps_that_nights_model_out(tmp_path):
    base = tmp_path / "base"
    *earlier, tonight = models(tmp_path, 3)
    good, bad = (push(model, base) for model in earlier)
    promotion.roll_back(str(base), "stable", None, print)
    with pytest.raises(ConvoyError, match=f"version {bad} was rolled back while"):
        promotion.push(str(tonight), str(base), Promotion(), print, lineage=Lineage(baseline=bad))
    assert (labels(base)["stable"], Registry(str(base)).versions()) == (good, [good, bad])


def test_pruning_spares_labels_the_way_back_and_other_pushers_versions(tmp_path):
    base = tmp_path / "base"
    dummy_model(base / "5")
    stables = [push(model, base, keep=1) for model in models(tmp_path / "stable", 3)]
    canaries = [push(model, base, keep=1, label="canary") for model in models(tmp_path, 3)]
    assert Registry(str(base)).versions() == [5, *stables[1:], canaries[-1]]


def test_the_stock_pushers_newest_version_counts_as_stable(tmp_path):
    base = tmp_path / "base"
    for name in ("5", "6"):
        dummy_model(base / name)
    version = push(dummy_model(tmp_path / "new"), base, label="canary")
    assert labels(base) == {"stable": 6, "canary": version}
    promotion.roll_back(str(base), "stable", None, print)
    assert labels(base) == {"stable": 5, "canary": 5}


def test_other_models_entries_are_left_alone(tmp_path):
    config = tmp_path / "all.config"
    config.write_text("""model_config_list { config {
        name: 'theirs' base_path: '/theirs' version_labels { key: 'prod' value: 3 }
        logging_config { sampling_config { sampling_rate: 0.5 } } } }""")
    (theirs,) = read_config(str(config)).model_config_list.config
    names, model = ['a "quoted" name', "b", "c"], dummy_model(tmp_path / "model")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: push(model, tmp_path / name, config_file=str(config)), names))
    entries = read_config(str(config)).model_config_list.config
    assert entries[0] == theirs
    assert {e.name: e.base_path for e in entries[1:]} == {n: str(tmp_path / n) for n in names}

    with pytest.raises(InputError, match="serves theirs from /theirs, not from"):
        push(model, tmp_path / "theirs", config_file=str(config))
    with pytest.raises(InputError, match="is served as b through"):
        push(model, tmp_path / "b", model_name="renamed")
    config.write_text("model_config_list {")
    with pytest.raises(InputError, match="is not a TF Serving model config"):
        push(model, tmp_path / "d", config_file=str(config))
    assert Registry(str(tmp_path / "d")).versions() == []


def test_a_holder_that_was_taken_over_can_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.3)
    folder, root = str(tmp_path / "lock"), str(tmp_path)
    with lock.locked(folder, root) as silent, lock.locked(folder, root) as successor:
        successor.write("file", b"new")
        with pytest.raises(SupersededError):
            silent.write("file", b"old")
    assert (tmp_path / "file").read_bytes() == b"new"


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
def test_a_label_moves_only_once_the_server_answers_rightly(tmp_path, protocol):
    base = tmp_path / "base"
    good, better, wrong, broken = (
        save_model(tmp_path / str(n), scale=float(n)) for n in (1, 2, 3, 4)
    )
    (broken / "variables/variables.data-00000-of-00001").write_bytes(b"")
    with preview(base / "models.config") as running, ThreadPoolExecutor() as pool:
        server = Server(address=running.addresses[protocol], load_timeout_seconds=60)
        client, answers, stop = connect(server), [], threading.Event()

        def push_expecting(model, answer):
            return push(model, base, extras=warmup_expecting(tmp_path, answer), server=server)

        def ask_all_along():
            inputs = {"examples": np.array([example(x=np.ones(4))], object)}
            while not stop.wait(0.01):
                outputs = client.predict(
                    ModelSpec("base", label="stable"), "serving_default", inputs
                )
                answers.append(outputs["outputs"].item())

        first = push_expecting(good, 4)
        asking = pool.submit(ask_all_along)
        try:
            with pytest.raises(ConvoyError, match=r"withdrawn: .* outputs has 12\.0 in place of 4"):
                push_expecting(wrong, 4)
            with pytest.raises(ConvoyError, match=r"withdrawn: .* could not load it"):
                push_expecting(broken, 16)
            assert Registry(str(base)).versions() == loaded(base) == [first]
            second = push_expecting(better, 8)
            wait_for(lambda: answers[-1] == 8 or asking.done())
            promotion.roll_back(str(base), "stable", server, print)
            wait_for(lambda: answers[-1] == 4 or asking.done())
        finally:
            stop.set()
        asking.result()
    assert second > first + 2  # a withdrawn number is not used again
    assert set(answers) == {4, 8}
    assert not any("refused" in line for line in running.said)


def test_without_its_address_the_server_gets_time_to_see_the_first_config(tmp_path):
    base, (one, two) = tmp_path / "base", (save_model(tmp_path / name) for name in "12")
    push(one, base)
    with preview(base / "models.config") as running:
        version = push(two, base, config_poll_seconds=0.5)
        client = connect(Server(address=running.addresses["grpc"]))
        wait_for(lambda: client.metadata(ModelSpec("base", label="stable")).version == version, 20)


def test_a_server_that_is_not_there_makes_the_push_fail_and_leave_nothing(tmp_path):
    server = Server(address=f"127.0.0.1:{free_port()}", load_timeout_seconds=0.3)
    with pytest.raises(ConvoyError, match=r"withdrawn: it was not AVAILABLE after 0\.3 s"):
        push(save_model(tmp_path / "model"), tmp_path / "base", server=server)
    assert Registry(str(tmp_path / "base")).versions() == []
    assert not read_config(f"{tmp_path}/base/models.config").model_config_list.config


def test_a_label_on_a_version_that_cannot_load_does_not_block_later_pushes(tmp_path):
    base, said = tmp_path / "base", []
    good, better = (save_model(tmp_path / name) for name in ("good", "better"))
    first = push(good, base)
    with preview(base / "models.config") as running:
        server = Server(address=running.addresses["grpc"], load_timeout_seconds=10)
        broken = push(dummy_model(tmp_path / "broken"), base, said, config_poll_seconds=0.2)
        assert not Registry(str(base)).history.moves[-1].is_confirmed
        wait_for(lambda: any("is refused" in line for line in running.said))
        version = push(better, base, said, server=server)
        assert connect(server).metadata(ModelSpec("base", label="stable")).version == version
    assert f"The server never moved stable to {broken}, and has it at {first}." in said


def test_a_push_fails_if_the_server_does_not_move_the_label(tmp_path):
    base, model = tmp_path / "base", save_model(tmp_path / "model")
    push(model, base)
    with preview(base / "models.config") as running:
        (held,) = loaded(base)

        def with_the_old_label():
            config = read_config(f"{base}/models.config")
            config.model_config_list.config[0].version_labels["stable"] = held
            return config

        running.models._read_config = with_the_old_label
        server = Server(address=running.addresses["grpc"], deadline_seconds=1)
        with pytest.raises(ConvoyError, match="has not moved stable"):
            push(save_model(tmp_path / "other"), base, server=server)
    assert (labels(base)["stable"], Registry(str(base)).versions()) == (held, [held])


@pytest.mark.parametrize("has_address", [True, False])
def test_a_rollback_right_after_a_move_does_not_stick(tmp_path, has_address):
    """The version before is still AVAILABLE then, and goes before the next config is read."""
    base, models = tmp_path / "base", [save_model(tmp_path / name) for name in "ab"]
    first = push(models[0], base)
    with preview(base / "models.config", poll_seconds=0.5) as running:
        server = Server(address=running.addresses["grpc"], deadline_seconds=3)
        push(models[1], base, server=server, config_poll_seconds=0.5)
        promotion.roll_back(str(base), "stable", server if has_address else None, print)
        time.sleep(1.5)
        assert connect(server).metadata(ModelSpec("base", label="stable")).version == first
    assert not any("refused" in line for line in running.said)


@pytest.mark.parametrize("mishap", ["the server is deaf", "a kill", "the server has stuck"])
def test_a_repeat_finishes_the_same_rollback(tmp_path, monkeypatch, mishap):
    base = tmp_path / "base"
    _, good, bad = (push(save_model(tmp_path / name), base) for name in "abc")
    with preview(base / "models.config") as running:
        server = Server(
            address=running.addresses["grpc"], deadline_seconds=1, load_timeout_seconds=1
        )
        with monkeypatch.context() as patch:
            frozen = read_config(f"{base}/models.config")
            if mishap == "a kill":
                patch.setattr(Registry, "note_move", lambda *_: sys.exit())
            else:
                patch.setattr(running.models, "_read_config", lambda: frozen)
            if mishap == "the server has stuck":
                promotion.roll_back(str(base), "stable", None, print)
            else:
                with pytest.raises((ConvoyError, SystemExit)):
                    promotion.roll_back(str(base), "stable", server, print)
                assert "rolled back" not in cli("versions", base)
        promotion.roll_back(str(base), "stable", Server(address=server.address), print)
        assert connect(server).metadata(ModelSpec("base", label="stable")).version == good
    pushes = Registry(str(base)).history.pushes
    assert [version for version, each in pushes.items() if each.rolled_back] == [bad]
