"""The pipeline that `init` writes, left alone through good nights and bad ones."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from tests.gate.days import PATTERN, Root, day, flipped_segment, name_of
from tests.support.runs import cli


class Project(Root):
    def __init__(self, folder, change=lambda rows: rows):
        super().__init__(folder)
        for number in (1, 2, 3):
            self.deliver(number, change(day(number)))
        cli("init", "churn", "--data=data", "--label=churned", "--spans", PATTERN, cwd=folder)
        self.runs = folder / "churn/runs"

    def run(self, *flags, expect=0):
        return cli("run", "churn/pipeline.py", *flags, cwd=self.folder, expect=expect)

    def stable(self):
        versions = json.loads(cli("versions", self.runs / "serving", "--json"))
        return next(each for each in versions if "stable" in each["labels"])

    def scores(self, rows):
        rows.to_csv(self.folder / "rows.csv", index=False)
        (output := self.folder / "scores.parquet").unlink(missing_ok=True)
        cli("predict", self.runs / "serving", self.folder / "rows.csv", "--output", output)
        return pd.read_parquet(output).iloc[:, 0]


def test_a_bad_night_is_held_and_its_correction_replaces_the_served_model(tmp_path):
    project, few_steps = Project(tmp_path), "--param=steps=300"
    project.run(few_steps)
    first = project.stable()
    project.deliver(4, day(4).assign(churned=0))
    assert "span 2026-03-04 is held" in project.run(few_steps, expect=2)
    assert project.stable() == first
    project.deliver(4)
    assert "The gate found it no worse" in project.run(few_steps)
    assert project.stable()["version"] > first["version"]


@pytest.mark.soak
def test_bad_nights_push_nothing_and_a_rollback_holds(tmp_path):
    project = Project(tmp_path)
    reported = float(re.search(r"Evaluator +auc ([\d.]+)", project.run())[1])
    assert reported == pytest.approx(
        roc_auc_score(day(3).churned, project.scores(day(3))), abs=2e-3
    )
    first = project.stable()["version"]

    for rows, message in (
        (day(4).assign(churned=0), "churned"),
        (flipped_segment(day(4)), "public"),
    ):
        project.deliver(4, rows)
        assert re.search(f"span 2026-03-04 is held.*\n.*{message}", project.run(expect=2))
    project.deliver(4)
    assert "The gate found it no worse" in project.run()
    assert project.stable()["version"] > first

    cli("rollback", project.runs / "serving")
    assert "Nothing is new" in project.run()
    project.deliver(5)
    assert "Span 2026-03-04 is set aside" in project.run()
    assert project.stable()["spans"] == [*map(name_of, (1, 2, 5))]

    good, module = project.stable(), tmp_path / "churn/model.py"
    module.write_text(
        module.read_text().replace('chosen["rate"]', "0.0").replace("(scores))", "(scores / 4))")
    )
    assert "It is worse than the served model" in project.run(expect=3)
    assert project.stable() == good

    entry = json.loads((project.runs / "last-run.json").read_text())
    for days, expect, message in ((3, 0, "Nothing is new"), (5, 2, "no new data has arrived")):
        aged = entry | {"arrivals": [each - days * 86_400 for each in entry["arrivals"]]}
        (project.runs / "last-run.json").write_text(json.dumps(aged))
        assert message in project.run(expect=expect)

    assert "may need a post-mortem" in cli(
        "clean", project.runs, "--older-than=0", "--keep=1", "--yes"
    )
    runs = json.loads(cli("status", project.runs, "--json"))["runs"]
    outcomes = "pushed,bad data,bad data,pushed,nothing new,pushed,refused,nothing new,bad data"
    assert [each["outcome"] for each in runs] == outcomes.split(",")
    assert (runs[6]["baseline"], runs[6]["reason"][:11]) == (good["version"], "It is worse")
    page = Path(cli("report", project.runs).strip()).read_text()
    assert page.count("Training report</summary>") == 4
    assert f"tested on span: {name_of(5)}" in page


@pytest.mark.soak
def test_the_model_does_not_extrapolate_and_takes_a_gap_in_any_column(tmp_path):
    project = Project(tmp_path)
    project.run()
    rows = day(9, 400).drop(columns="churned")
    dates = ["2026-03-02", "2026-03-09", "2026-03-12", "2027-08-05", None]
    variants = [rows.assign(date=date) for date in dates]
    variants += [rows.assign(tenure=tenure) for tenure in (69, 5000)]
    variants += [rows.assign(**{column: None}) for column in rows]
    last, later, *others = project.scores(pd.concat(variants)).to_numpy().reshape(-1, 400)
    assert later == pytest.approx(last, abs=1e-6)
    assert [each.mean() for each in others[:3]] == pytest.approx([last.mean()] * 3, abs=0.025)
    assert others[3] == pytest.approx(others[4], abs=1e-6)
    assert [each.mean() for each in others[5:]] == pytest.approx([last.mean()] * 5, abs=0.08)


@pytest.mark.soak
def test_a_canary_is_judged_by_labels_as_the_data_spells_them_and_skew_is_named(tmp_path):
    def worded(rows):
        return rows.assign(churned=rows.churned.map({0: "no", 1: "yes"}))

    project = Project(tmp_path, worded)
    file = tmp_path / "churn/pipeline.py"
    text = file.read_text().replace("CsvFormat, ", "CsvFormat, Promotion, ")
    file.write_text(
        text.replace("spans=SPANS,", 'spans=SPANS, promotion=Promotion(label="canary"),')
    )
    project.run()
    project.deliver(4, worded(day(4)))
    project.run()
    rows = day(9, 2000)
    worded(rows).to_csv(tmp_path / "log.csv", index=False)
    judge = "judge", project.runs / "serving", "--rows", tmp_path / "log.csv", "--json"
    found = json.loads(cli(*judge, "--label-key", "churned"))
    assert (found["verdict"] != "rollback", found["skew"]) == (True, {})
    assert found["findings"][0]["old"] == pytest.approx(
        log_loss(rows.churned, project.scores(rows))
    )
    rows.assign(refund=rows.refund * 100).to_csv(tmp_path / "log.csv", index=False)
    assert [*json.loads(cli(*judge))["skew"]] == ["refund"]
    version = project.runs / f"serving/{found['canary']}"
    assert "TF Serving can run" in cli("verify", version, "--examples", tmp_path / "log.csv")
