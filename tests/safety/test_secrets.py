"""No secret is stored or printed, and a copy of data is as private as its source."""

import base64
import http.server
import json
import os
import shutil
import stat
import threading

import google.auth
import pytest
from google.auth.credentials import AnonymousCredentials

from tests.safety.scripts import Script
from tests.support.modules import write_module
from tests.support.runs import CLI, Run, cli
from tests.support.servers import daemon
from tfx_convoy import storage
from tfx_convoy.config.clusters import Slurm
from tfx_convoy.errors import InputError
from tfx_convoy.launchers import secret_env

USES_SECRETS = """
    os.environ.setdefault("API_KEY", "")
    x = np.ones((8, 4))
    settings = {"rate": 0.1, "key": os.environ["API_KEY"], "password": sys.argv[1:3]}
    callbacks = [keras.callbacks.LearningRateScheduler(lambda _: settings["rate"]), watcher()]
    dense().fit(x, x[:, 0], batch_size=2, epochs=2, callbacks=callbacks, verbose=0)
    open("seen", "w").write(" ".join([os.environ["API_KEY"], *sys.argv[1:]]))
"""


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_scripts_secrets_reach_it_are_not_kept_and_can_be_rotated(tmp_path, monkeypatch):
    run, printed = Script(tmp_path, USES_SECRETS, workers=1), ""
    for age in ("old", "new"):
        monkeypatch.setenv("API_KEY", f"hush-{age}-key")
        run._arguments = ["--db-password", f"hush-{age}", f"--token=hush-{age}", "-p", "hush", "7"]
        printed += run.train() + run.train(dry_run=True)
        assert (tmp_path / "seen").read_text().split() == [f"hush-{age}-key", *run._arguments]
    assert run.epochs_trained() == [0, 1]
    run._arguments[-2:] = "hush-other", "8"
    printed += run.train(expect=2)
    assert '"-p", "***", "7"], now [' in printed
    printed += cli("status", run.dir, "--json") + cli("report", run.dir)
    assert b"hush" not in stored(run.dir) + printed.encode()


def test_a_secret_in_the_custom_config_is_kept_only_as_a_digest(data, tmp_path):
    run = Run(tmp_path, data, module=write_module(tmp_path), workers=1, steps=2)
    run.train(custom_config='{"db": {"password": "hush"}, "pad_token": "P"}')
    assert "already finished" in run.train(
        custom_config='{"db": {"password": "hush"}, "pad_token": "P"}'
    )
    output = run.train(expect=2, custom_config='{"db": {"password": "hush-2"}, "pad_token": "Q"}')
    assert 'now {"db": {"password": "***"}, "pad_token": "Q"}' in output
    assert b"hush" not in stored(run.dir) + output.encode()


@pytest.mark.parametrize(
    "name",
    "PGPASSWORD SECRET_KEY AZURE_STORAGE_KEY MYSQL_PWD OPENAI_KEY DB_PASS HF_TOKEN".split(),  # noqa: SIM905
)
def test_a_variable_that_looks_like_a_secret_is_refused(name):
    with pytest.raises(InputError, match=f"{name} looks like a secret.*secret_env"):
        Slurm(env={name: "hush"})


@pytest.mark.parametrize("value", ["$hush", "{hush", "[hush", "`hush"])
def test_a_password_may_begin_with_any_sign(value):
    with pytest.raises(InputError, match="PGPASSWORD looks like a secret"):
        Slurm(env={"PGPASSWORD": value})


def test_other_variables_pass():
    names = "LABEL_KEY PWD TOKENIZERS_PARALLELISM MAX_TOKENS PASSWORD_FILE AWS_ACCESS_KEY_ID"
    assert len(Slurm(env=dict.fromkeys(names.split(), "x")).env) == 6


@pytest.mark.parametrize(
    ("launcher", "setting", "arguments"),
    [
        ("manual", None, ["--db-password", "hush"]),
        ("manual", None, ["postgres://me:hush@db"]),
        ("slurm", "setup=export WANDB_API_KEY=hush", []),
        ("ray", 'runtime_env={"env_vars": {"OPENAI_KEY": "hush"}}', []),
        ("kubernetes", 'native_pod={"env": [{"name": "PGPASSWORD", "value": "hush"}]}', []),
        ("manual", "secret_env.API_KEY=hush", []),
    ],
)
def test_a_cluster_job_that_would_store_a_secret_is_refused(tmp_path, launcher, setting, arguments):
    image = "i" if launcher == "kubernetes" else None
    run = Script(tmp_path, "", *arguments, launcher=launcher, set=setting, image=image, detach=True)
    output = run.train(expect=2)
    assert ("secret_env" in output, "hush" in output, run.dir.exists()) == (True, False, False)


def test_a_node_fetches_a_secret_by_reference_and_the_token_is_its_owners(tmp_path):
    (tmp_path / "key").write_text("hush\n")
    options = {"launcher": "manual", "set": f"secret_env.API_KEY={tmp_path}/key", "detach": True}
    run = Script(tmp_path, USES_SECRETS, "--password={env:API_KEY}", **options)
    run.train()
    joins = [[*CLI, "join", run.dir, f"--node={node}", "--host=127.0.0.1"] for node in (0, 1)]
    with daemon(joins[0], tmp_path / "0.log") as chief, daemon(joins[1], tmp_path / "1.log"):
        assert chief.wait(120) == 0
    assert (tmp_path / "seen").read_text() == "hush --password=hush"
    assert b"hush" not in stored(run.dir)
    assert stat.S_IMODE((run.dir / "launches/000001/chief.json").stat().st_mode) == 0o600
    assert not any("ports are open" in notice for notice in run.status()["notices"])


def test_a_version_in_secret_manager_is_fetched_by_its_rest_api(monkeypatch):
    version = "projects/p/secrets/key/versions/latest"

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == f"/v1/{version}:access" else 404)
            self.end_headers()
            payload = {"data": base64.b64encode(b"hush").decode()}
            self.wfile.write(json.dumps({"name": version, "payload": payload}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(
            secret_env, "_SECRET_MANAGER", f"http://127.0.0.1:{server.server_port}/v1"
        )
        monkeypatch.setattr(google.auth, "default", lambda _: (AnonymousCredentials(), None))
        assert secret_env.fetch_secrets({"KEY": version}) == {"KEY": "hush"}
        with pytest.raises(InputError, match=r"secret_env\.KEY: Secret Manager answers 404"):
            secret_env.fetch_secrets({"KEY": version.replace("key", "other")})
        server.shutdown()


@pytest.mark.parametrize("cache", [None, "cache"])
def test_a_packed_copy_is_no_more_readable_than_its_source(data, tmp_path, cache):
    private = shutil.copy(data.folder / "train-0.gz", tmp_path)
    os.chmod(private, 0o600)
    options = {"module": write_module(tmp_path), "train": private, "workers": 1, "steps": 2}
    run = Run(tmp_path, data, **options, eval=None, cache_dir=cache and tmp_path / cache)
    run.train()
    copies = [*tmp_path.rglob("part-0*"), run.dir / "data/preview.json"]
    assert [stat.S_IMODE(each.stat().st_mode) for each in copies] == [0o600, 0o600]


def test_records_in_a_programs_shuffle_buffer_are_for_its_owner_alone(tmp_path):
    text = """
    words = tf.data.Dataset.range(500).map(lambda n: "PATIENT".lower() + tf.as_string(n))
    rows = words.filter(lambda _: True).shuffle(100).map(lambda _: (tf.ones(4), tf.ones(1)))
    dense().fit(rows.batch(4), epochs=4, steps_per_epoch=10, callbacks=[watcher()], verbose=0)
    """
    (run := Script(tmp_path, text, workers=1)).train()
    holders = [x for x in run.dir.rglob("*") if x.is_file() and b"patient" in x.read_bytes()]
    assert {stat.S_IMODE(each.stat().st_mode) for each in holders} == {0o600}


@pytest.mark.parametrize(
    ("folder", "file", "expected"),
    [(0o755, 0o644, 0o666), (0o755, 0o640, 0o660), (0o700, 0o644, 0o600), (0o755, 0o604, 0o600)],
)
def test_a_sources_folder_counts_too(tmp_path, folder, file, expected):
    (tmp_path / "data").mkdir()
    (source := tmp_path / "data/rows").touch()
    source.chmod(file)
    source.parent.chmod(folder)
    assert storage.mode_for_copy([str(source)], f"{tmp_path}/run") == expected
