"""`status` and `report` on a pipeline's root, and who is told of what."""

import html.parser
import json
import os
import re
import shutil
import subprocess
import sys
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.gate.days import Root, day
from tests.nights.webhook import webhook
from tests.support.runs import cli
from tests.support.servers import free_port
from tests.support.serving import dummy_model, push
from tfx_convoy import alerts
from tfx_convoy.gate.verdict import Finding, Verdict
from tfx_convoy.nights.record import Night, Nights
from tfx_convoy.serving import promotion
from tfx_convoy.serving.registry import MODEL_CARD
from tfx_convoy.system.linux import ProcessIdentity

HOSTILE = (
    '"></pre></svg><img src=x onerror=document.title=`hit`><script>document.title=`hit`</script>'
)
OUTCOMES = ["pushed", "bad data", "pushed", "refused", "nothing new", "failed"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    days = Root(tmp_path_factory.mktemp("nights"))
    for number in range(1, 5):
        days.deliver(number, day(number).rename(columns={"spend": HOSTILE}))
    days.read()
    nights, base = Nights(f"{days.path}/artifacts"), f"{days.path}/serving"
    numbers = {"count": 100, "old": 0.4, "new": 0.5, "low": 0.05, "high": 0.15}
    finding = Finding(against="served", rows=HOSTILE, is_slice=True, is_worse=True, **numbers)
    for place, outcome in enumerate(OUTCOMES):
        night = nights.begin(
            Night(pipeline=HOSTILE, spans=[HOSTILE], seconds={HOSTILE: 30.0 + place})
        )
        night.outcome, night.reason = outcome, f"{HOSTILE} {place} {'long ' * 60}"
        if outcome in ("pushed", "refused"):
            night.metrics, night.has_report = {HOSTILE: 0.8 - place / 100}, True
            night.verdict = Verdict(findings=[finding])
            nights.store.write(
                night.report, b"<h1>Finished</h1><script>top.document.title=`hit`</script>"
            )
        if outcome == "pushed":
            model = dummy_model(days.folder / str(place))
            night.version = push(model, base, extras={MODEL_CARD: HOSTILE.encode()})
        nights.end(night)
    promotion.roll_back(base, "stable", None, print)
    gone = ProcessIdentity.own().model_copy(update={"started": 1})
    nights.begin(Night(pipeline=HOSTILE, owner=gone))
    return days.path


def test_status_lists_every_night_and_a_killed_one_as_failed(root):
    found = json.loads(cli("status", root, "--json"))
    assert [each["outcome"] for each in found["runs"]] == [*OUTCOMES, "failed"]
    assert [each["action"] for each in found["moves"]] == ["push", "push", "rollback"]
    assert re.search(r"bad data +\S+ src=x.* 1 long", cli("status", root))


def test_prometheus_reads_the_metrics(root):
    families = text_string_to_metric_families(cli("status", root, "--prometheus"))
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels.pop("pipeline") for sample in samples} == {HOSTILE}
    values = {(s.name.removeprefix("tfx_convoy_"), *s.labels.values()): s.value for s in samples}
    assert (values["runs_total", "failed"], values["last_run_outcome", "failed"]) == (2, 1)
    assert (values["rollbacks_total",], values["last_metric", HOSTILE]) == (1, 0.77)
    assert 0 < values["served_model_age_seconds",] < 600


def test_a_users_text_stays_text_in_the_page(root, tmp_path):
    cli("report", root, "--output", tmp_path / "page.html")
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert not {"img", "script"} & set(tags)
    assert (tags.count("svg"), tags.count("iframe")) == (4, 3)
    assert sum(HOSTILE in text for text in texts) > 20


PROBE = """<script>
const nights = [...document.querySelectorAll("details.night")];
const shown = () => [...document.querySelectorAll(".night td")].filter(e => e.checkVisibility());
const before = shown().length;
document.querySelectorAll("summary").forEach(each => each.click());
setTimeout(() => document.body.dataset.found = JSON.stringify({
  nights: nights.length, before, after: shown().length > 20, hit: document.title == "hit",
  overflows: document.documentElement.scrollWidth > innerWidth,
  requests: performance.getEntriesByType("resource").length,
  charts: [...document.querySelectorAll("polyline")].filter(e => e.getBBox().width > 50).length,
}), 1000);
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
@pytest.mark.parametrize("width", [500, 1300])
def test_the_page_in_a_browser(root, tmp_path, width):
    cli("report", root, "--output", page := tmp_path / "page.html")
    page.write_text(page.read_text() + PROBE)
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --no-first-run"
    flags += f" --disable-component-update --virtual-time-budget=5000 --window-size={width},900"
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}", "--dump-dom", page]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    found = json.loads(html.unescape(re.search('data-found="(.*?)"', dom)[1]))
    assert found.pop("charts") >= 4
    assert found == {
        "nights": 7,
        "before": 0,
        "after": True,
        "hit": False,
        "overflows": False,
        "requests": 0,
    }


def test_a_root_from_before_the_records_shows_its_pushes(tmp_path):
    version = push(dummy_model(tmp_path / "model"), tmp_path / "serving")
    (night,) = json.loads(cli("status", tmp_path, "--json"))["runs"]
    assert (night["outcome"], night["version"]) == ("pushed", version)


def test_a_bad_night_a_killed_one_and_a_rollback_are_told_and_a_good_one_is_not(
    tmp_path, monkeypatch
):
    nights, base, file = Nights(str(tmp_path)), tmp_path / "base", tmp_path / "told; of it"
    keep = "import sys; open(sys.argv[1], 'a').write(sys.stdin.read() + chr(10))"
    monkeypatch.setenv(alerts.COMMAND, f'{sys.executable} -c "{keep}" "{file}"')
    with webhook(failures=1) as (address, received):
        monkeypatch.setenv(alerts.WEBHOOK, address)
        nights.begin(Night(started=time.time() - 9))
        for outcome in ("pushed", "nothing new", "refused"):
            nights.end(nights.begin(Night(outcome=outcome, reason="<!channel>")))
        versions = [push(dummy_model(tmp_path / name), base) for name in "ab"]
        cli("rollback", base, env=os.environ)
    assert [each["event"] for each in received] == ["failed", "refused", "rollback"]
    assert received == [json.loads(line) for line in file.read_text().splitlines()]
    assert received[1]["text"].endswith("&lt;!channel&gt;")
    assert f"rolled stable of base back from {versions[1]} to {versions[0]}" in received[2]["text"]


def test_a_webhook_that_is_down_is_named_without_its_secret_address(monkeypatch, capsys):
    monkeypatch.setenv(alerts.WEBHOOK, f"http://127.0.0.1:{free_port()}/hush")
    monkeypatch.setattr(alerts, "_PAUSES", (0,))
    alerts.tell("failed", "text", {})
    assert capsys.readouterr().err == "tfx-convoy: TFX_CONVOY_WEBHOOK was not told: URLError\n"
