import json
import os

import jsonschema
import pytest
from helpers import ROOT, simulate

import stepbench
from stepbench.core.store import schema
from stepbench.study.commands import AXES_OF

SAVED = sorted((ROOT / "tests" / "core").glob("format-1-*.json"))


@pytest.fixture
def results():
    return simulate([({"attention": "eager"}, 10, 100), ({"attention": "sdpa"}, "oom", None)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_results_survive_a_round_trip_however_they_are_saved_again(results, tmp_path, encoding):
    path = tmp_path / "r.json"
    results.save(path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert stepbench.load(path) == results


def test_fields_from_a_later_release_are_kept(results, tmp_path):
    data = results.model_dump()
    data["rows"][0]["novelty"] = [1]
    (tmp_path / "r.json").write_text(json.dumps(data))
    assert stepbench.load(tmp_path / "r.json").model_dump() == data


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "rows": [', "cut short"),
        ("[]", "not a stepbench results file"),
        ('{"format": 2}', "Upgrade stepbench"),
        ('{"format": 1, "command": "run", "rows": [{"id": "a"}]}', "rows.0.model"),
    ],
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, text, message):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(stepbench.UsageError, match=message):
        stepbench.load(tmp_path / "r.json")


def test_a_full_disk_leaves_the_last_save_whole(results, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "r.json"
    path.write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        results.save(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("earlier", [path])


def test_the_published_schema_is_current():
    def fields(document):
        return {
            name: sorted(part["properties"]) for name, part in {**document["$defs"], "": document}.items()
        }

    published = json.loads((ROOT / "docs" / "results.schema.json").read_text())
    assert fields(published) == fields(json.loads(schema())), "run `make schema`"


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_a_format_1_file_opens_whole_and_fits_the_schema(path, tmp_path):
    saved = json.loads(path.read_text(encoding="utf-8"))
    jsonschema.validate(saved, json.loads((ROOT / "docs" / "results.schema.json").read_text()))
    assert stepbench.load(path).model_dump(exclude_unset=True) == saved
    stepbench.load(path).save(tmp_path / "again.json")
    assert stepbench.load(tmp_path / "again.json") == stepbench.load(path)


def test_each_command_has_a_saved_file():
    assert {stepbench.load(path).command for path in SAVED} == {*AXES_OF, "watch"}
