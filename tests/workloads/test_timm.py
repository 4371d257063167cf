import pytest
from helpers import verdicts

from stepbench import UsageError


def test_a_bare_timm_name_takes_set_image_size_and_attention(run):
    results = run("test_vit", image_size=32, attention="eager,sdpa", set={"depth": 2, "num_classes": 7})
    assert [row.observed["attention_kernel"] for row in results.rows] == ["eager", "flash"]
    assert verdicts(results) == ["match"] * 2
    block, outside = 12 * 64**2 - 2 * 64 * 64 + 12 * 64, 3 * 16 * 16 * 64 + 64 + (5 + 1 + 2) * 64 + 65 * 7
    assert results.rows[0].parameters == 2 * block + outside


def test_a_timm_convolutional_net_has_its_own_size_and_no_attention(run):
    default, flex = (run("timm:test_resnet", batch=2, attention=name).rows[0] for name in (None, "eager"))
    assert (default.variant["image_size"], default.variant["attention"]) == (160, None)
    assert default.observed["inputs"] == {"x": [2, 3, 160, 160], "labels": [2]}
    assert flex.status == "unsupported"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("timm:resnet_18", {}, "Did you mean 'resnet18'"),
        ("BertForMaskLM", {}, "Did you mean 'BertForMaskedLM'"),
        ("timm:test_vit", {"set": "dept=2"}, "Did you mean 'depth'"),
        ("vit-giant", {"weights": "pretrained"}, "no pretrained weights"),
        ("torchbench:hf_Bert", {}, "needs TorchBench"),
    ],
)
def test_a_name_that_cannot_be_used_says_why(run, model, options, message):
    with pytest.raises(UsageError, match=message):
        run(model, **options)
