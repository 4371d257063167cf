import pytest
from helpers import rendered, user

import stepbench


@pytest.fixture
def models(tmp_path):
    def write(*lines):
        (tmp_path / "models.txt").write_text("\n".join(lines))
        return f"@{tmp_path / 'models.txt'}"

    return write


def test_one_bad_model_is_one_failed_row(run, models, tmp_path):
    (tmp_path / "dies.py").write_text("import os\nos.abort()")
    listed = models("hf:NoSuchModel", "dies.py:build", f"{user('linear')},3", "./gone", "mini-clip")
    results = run(listed, seq=100, accumulate="1,2")
    assert [row.status for row in results.rows] == [
        "error",
        "crashed",
        "ok",
        "ok",
        "error",
        *["unsupported"] * 2,
    ]
    assert results.rows[2].variant["batch"] == results.rows[2].samples_per_step == 3
    assert "beyond the 77 positions" in results.rows[5].reason
    assert "line 4 of" in rendered(results)


def test_the_flag_wins_over_a_lists_batch(run, models):
    (row,) = run(models(f"{user('linear')},3", f"{user('linear')} 5"), batch=2).rows
    assert row.variant["batch"] == 2


def test_a_list_of_bad_models_is_saved_and_resumes_once_mended(run, models, tmp_path):
    out = tmp_path / "r.json"
    run(models("./gone"), out=out)
    assert [row.status for row in stepbench.load(out).rows] == ["error"]
    assert [row.status for row in run(models(user("linear")), out=out, resume=True).rows] == ["ok"]
