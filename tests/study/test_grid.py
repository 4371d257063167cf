import pytest
from helpers import user

from stepbench.study.progress import Listener


@pytest.fixture
def plan(run):
    class Planner(Listener):
        def __init__(self):
            self.notices = []

        def notice(self, text):
            self.notices.append(text)

        def planned(self, rows):
            self.variants = [row.variant for row in rows]

    def dry_run(*models, **options):
        planner = Planner()
        assert run(*models, listener=planner, dry_run=True, **options).rows == []
        return planner

    return dry_run


def test_the_grid_is_the_product_with_defaults_filled_in(plan):
    variants = plan("mini-gpt2", seq="16,8", attention="eager,sdpa").variants
    assert [(v["seq"], v["attention"]) for v in variants] == [
        (16, "eager"),
        (16, "sdpa"),
        (8, "eager"),
        (8, "sdpa"),
    ]
    applied = {
        "batch": 4,
        "precision": "fp32",
        "optimizer": "adamw",
        "optimizer_impl": "fused",
        "clip": "off",
    }
    assert applied.items() <= variants[0].items()


def test_rows_that_differ_only_in_what_does_not_apply_are_one(plan):
    variants = plan(user("linear"), phases="no-grad,all", optimizer="adamw,sgd", fullgraph=True).variants
    assert [(v["phases"], v["optimizer"], v["fullgraph"]) for v in variants] == [
        ("no-grad", None, False),
        ("all", "adamw", False),
        ("all", "sgd", False),
    ]


def test_keys_go_to_the_optimizers_and_models_that_have_them(plan):
    variants = plan(user("linear"), optimizer="adamw,sgd,rmsprop", optimizer_arg="betas=0.8,0.9").variants
    assert [(v["optimizer_arg"], v["optimizer_impl"]) for v in variants] == [
        ({"lr": 1e-5, "betas": [0.8, 0.9]}, "fused"),
        ({"lr": 1e-5, "momentum": 0.9}, "fused"),
        ({"lr": 1e-5}, "loop"),
    ]
    variants = plan("mini-gpt2", user("linear"), set="width=8,16").variants
    assert [v["set"] for v in variants] == [{}, {"width": 8}, {"width": 16}]


def test_a_flag_without_effect_is_said_and_not_recorded(plan):
    planner = plan(user("linear"), seq=16)
    assert (planner.variants[0]["batch"], planner.variants[0]["seq"]) == (8, None)
    assert planner.notices == ["--seq has no effect: the function has no parameter named seq."]
