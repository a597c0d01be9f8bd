import contextlib
import datetime
import ipaddress
import json
import socket
import ssl
import threading
import urllib.request

import grpc
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.data import example, write_records
from tests.support.modules import Stepper, make_job
from tests.support.runs import cli, flags
from tests.support.serving import preview, push, save_model
from tfx_convoy.cli.flags.csv import csv_format
from tfx_convoy.errors import ConvoyError, InputError
from tfx_convoy.serving.options import Server
from tfx_convoy.serving.preview.grpc_api import grpc_server
from tfx_convoy.serving.preview.rest_api import rest_server
from tfx_convoy.serving.protocol.client import ModelSpec, connect
from tfx_convoy.serving.rows import read_rows
from tfx_convoy.serving.scoring import score
from tfx_convoy.serving.session import SessionModel

MODULE = """
    SPEC = {
        "Trip Miles": tf.io.FixedLenFeature([1], tf.float32),
        "zip": tf.io.FixedLenFeature([], tf.string),
        "stops": tf.io.VarLenFeature(tf.int64),
        "unused": tf.io.FixedLenFeature([], tf.float32),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    def inputs_fn(f):
        stops = tf.cast(tf.sparse.reduce_sum(f["stops"], 1), tf.float32)
        digits = tf.cast(tf.strings.length(f["zip"]), tf.float32)
        return tf.stack([f["Trip Miles"][:, 0], digits, tf.reshape(stops, [-1]), digits], 1) / 9
"""
ROWS = [{"Trip Miles": 2, "zip": "0123", "stops": [1, 2]}, {"Trip Miles": 0.5, "zip": "7"}]
CSV = 'zip,note,Trip Miles,stops\n0123,a,2,"[1, 2]"\n7,b,0.5,\n'


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), stream := pa.BufferOutputStream())
    return stream.getvalue().to_pybytes()


@pytest.fixture(scope="module")
def served(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("served")
    records = [example(**row | {"Trip Miles": float(row["Trip Miles"])}, label=1) for row in ROWS]
    job = make_job(folder, data, MODULE, write_records(folder / "train", records))
    Stepper(job, records, []).export()
    assert tf.saved_model.load(str(folder / "run/model")).signatures  # as Evaluator loads it
    config = str(folder / "models.config")
    push(folder / "run/model", folder / "trips", config_file=config)
    push(save_model(folder / "foreign"), folder / "sums", config_file=config)
    with SessionModel(folder / "run/model") as model, preview(config) as running:
        running.expected = model.predict(records)["outputs"]
        yield running


def scored(
    served, file, text, model="trips", signature="serving_default", protocol="grpc", **layout
):
    file.write_bytes(text.encode() if isinstance(text, str) else text)
    client = connect(Server(address=served.addresses[protocol]))
    rows, served.warnings = read_rows(str(file), csv_format(**layout)), []
    return list(score(client, ModelSpec(model), signature, rows, served.warnings.append))


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.csv", CSV),
        ("ROWS.CSV", "\ufeff" + CSV.replace("\n", "\r\n\r\n").replace(",a,2", ", a, 2") + ",,,\n"),
        ("rows.txt", CSV.replace("Trip Miles", "trip miles").replace("0123,", " 0123 ,")),
        ("rows.csv", "zip\tTrip Miles\tstops\n0123\t2\t[1, 2]\n7\t0.5\tN/A\n"),
        ("rows.csv", "Trips in May\n" + CSV.replace("0.5", '"0,5"')),
        ("rows.csv", "sep=,\n" + CSV.replace("0.5", "$0.50")),
        pytest.param("rows", parquet(ROWS), id="parquet"),
        ("rows.json", json.dumps([ROWS[0], ROWS[1] | {"stops": None}])),
        ("rows.json", json.dumps(ROWS)),
        ("rows.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS)),
    ],
)
def test_rows_get_the_models_own_answers(served, tmp_path, name, text, protocol):
    answers = scored(served, tmp_path / name, text, protocol=protocol)
    np.testing.assert_allclose([row["outputs"] for row in answers], served.expected, 1e-6)


def test_the_command_prints_only_its_json(served, tmp_path):
    (tmp_path / "rows.csv").write_text("zip;Trip Miles;stops\n0123;2;[1, 2]\n7;0,5;NA\n")
    options = {"server": served.addresses["grpc"], "label": "stable", "deadline": 60}
    options |= {"separator": ";", "decimal": ",", "missing": "NA"}
    output = cli("predict", "trips", tmp_path / "rows.csv", *flags(**options))
    answers = [json.loads(line)["outputs"] for line in output.splitlines()]
    np.testing.assert_allclose(answers, served.expected, 1e-6)


def test_plain_json_works_on_the_named_signature(served):
    body = json.dumps({"signature_name": "serving_features", "instances": ROWS[:1]})
    url = f"{served.addresses['rest']}/v1/models/trips:predict"
    with urllib.request.urlopen(url, body.encode()) as answer:
        np.testing.assert_allclose(json.load(answer)["predictions"], served.expected[:1], 1e-6)


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
@pytest.mark.parametrize("signature", ["serving_default", "serving_features"])
def test_an_optional_feature_may_be_left_out_of_some_rows_or_all(
    served, tmp_path, signature, protocol
):
    for first in (0, 1):
        text = json.dumps(ROWS[first:])
        answers = scored(served, tmp_path / "a.json", text, "trips", signature, protocol)
        np.testing.assert_allclose(
            [row["outputs"] for row in answers], served.expected[first:], 1e-6
        )
        assert served.warnings == ["no row has stops, which the model takes as missing"] * first


def test_grpc_feeds_the_defaults_and_rest_says_what_to_send_for_none(served):
    inputs = {"Trip Miles": np.float32([0.5, 0.5]), "zip": np.array([b"7", b"7"], object)}
    client = connect(Server(address=served.addresses["grpc"]))
    outputs = client.predict(ModelSpec("trips"), "serving_features", inputs)["outputs"]
    np.testing.assert_allclose(outputs, served.expected[[1, 1]], 1e-6)
    for row in (ROWS[1], ROWS[1] | {"stops": None}):
        body = json.dumps({"signature_name": "serving_features", "instances": [row]}).encode()
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(f"{served.addresses['rest']}/v1/models/trips:predict", body)
        assert "takes no null" in refusal.value.read().decode()


def test_a_model_that_is_not_ours(served, tmp_path):
    text = 'x,city\n"[1, 2, 3, 4.5]",12\n'
    assert scored(served, tmp_path / "a.csv", text, "sums") == [{"outputs": [10.5]}]
    (answer,) = scored(served, tmp_path / "a.csv", text, "sums", "named", "rest")
    assert answer == {"total": 10.5, "city": "12", "city_bytes": "12"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CSV.replace("Trip Miles", "miles"), "needs Trip Miles, but the rows have miles"),
        (
            "a.csv",
            CSV.replace("0.5", '"1,500"'),
            "line 3 of .* has '1,500' for Trip Miles.* --decimal",
        ),
        ("a.csv", CSV.replace("0.5,", "0.5,1.5"), "has '1.5' for stops; write a whole number"),
        ("a.csv", CSV.replace("0.5", ""), "line 3 of .*: Trip Miles is empty, but"),
        ("a.csv", CSV.replace("0.5", "NaN"), "line 3 of .*: Trip Miles is empty, but"),
        ("a.csv", CSV.encode("utf-16"), "is not UTF-8"),
        ("a.csv", "zip\n", "has no rows"),
        ("a.json", json.dumps([ROWS[0] | {"zip": 123}]), "row 1 of .* has 123 for zip; write text"),
        ("a.json", "[1]", "row 1 of .* is no object"),
        ("a.jsonl", "{}\n{", "line 2 of .* is not JSON"),
        ("a.xlsx", b"PK\x03\x04\xff", "save it as CSV UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_names_the_cause(served, tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        scored(served, tmp_path / name, text)


def test_a_missing_file_is_the_users_mistake(tmp_path):
    assert "a.csv does not exist" in cli("predict", "trips", tmp_path / "a.csv", expect=2)


def test_csv_flags_are_refused_for_json(served, tmp_path):
    with pytest.raises(InputError, match="are for CSV"):
        scored(served, tmp_path / "a.json", json.dumps(ROWS), decimal=",")


@pytest.mark.parametrize(
    ("scheme", "message"), [("grpc", "DEADLINE_EXCEEDED"), ("http", "timed out")]
)
def test_a_silent_server_meets_the_deadline(scheme, message):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server = Server(
            address=f"{scheme}://127.0.0.1:{silent.getsockname()[1]}", deadline_seconds=0.2
        )
        with pytest.raises(ConvoyError, match=message):
            connect(server).metadata(ModelSpec("trips"))


@pytest.fixture
def certificate(tmp_path):
    """Signed by itself, and good for the server and the client alike."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = builder.add_extension(x509.SubjectAlternativeName([address]), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (tmp_path / "cert").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (tmp_path / "key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return tmp_path / "cert", tmp_path / "key"


@contextlib.contextmanager
def demanding_certificates(scheme, models, cert, key):
    if scheme == "grpcs":
        server, pair = grpc_server(models, 1 << 20), (key.read_bytes(), cert.read_bytes())
        port = server.add_secure_port(
            "127.0.0.1:0", grpc.ssl_server_credentials([pair], pair[1], True)
        )
        server.start()
        yield port
        server.stop(0)
        return
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    context.load_cert_chain(cert, key)
    context.verify_mode = ssl.CERT_REQUIRED
    with rest_server(models, "127.0.0.1", 0, 1 << 20) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize("scheme", ["grpcs", "https"])
def test_tls(served, certificate, scheme):
    cert, key = map(str, certificate)
    with demanding_certificates(scheme, served.models, *certificate) as port:

        def ask(**files):
            return connect(Server(address=f"{scheme}://127.0.0.1:{port}", **files)).metadata(
                ModelSpec("sums")
            )

        assert "named" in ask(ca_file=cert, cert_file=cert, key_file=key).signatures
        for files in ({"ca_file": cert}, {"cert_file": cert, "key_file": key}):
            with pytest.raises(ConvoyError, match=f"{port}: "):
                ask(**files)
        with pytest.raises(ConvoyError, match=r"cannot read .*absent"):
            ask(ca_file="absent")
    with pytest.raises(InputError, match="is not grpcs:// or https://"):
        Server(address="127.0.0.1:1", ca_file=cert)


def test_the_commands_that_ask_a_server_over_tls(certificate, tmp_path):
    base, (cert, key) = tmp_path / "base", certificate
    first = push(save_model(tmp_path / "first"), base)
    second = push(save_model(tmp_path / "second", scale=2.0), base, label="canary")
    (tmp_path / "rows.json").write_text('[{"x": [1, 1, 1, 1], "city": "oslo"}]')
    with (
        preview(base / "models.config") as running,
        demanding_certificates("grpcs", running.models, cert, key) as port,
    ):
        server = flags(server=f"grpcs://127.0.0.1:{port}", deadline=30)
        server += flags(ca_file=cert, cert_file=cert, key_file=key)
        chosen = flags(version=second, signature="named")
        assert '"total": 8.0' in cli("predict", "base", tmp_path / "rows.json", *server, *chosen)
        server += flags(label="stable", load_timeout=60)
        assert f"Version {second} of base is stable" in cli("promote", base, *server)
        assert f"Version {first} of base is stable" in cli("rollback", base, *server)
