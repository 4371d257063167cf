"""Bad input is refused with its cause, before any row runs."""

import pytest
import yaml
from helpers import ROOT, json_values, make_request, user
from hypothesis import given
from hypothesis import strategies as st

from stepbench import UsageError
from stepbench.axes import AXES
from stepbench.commands import COMMANDS
from stepbench.study.progress import Listener


class NoRowMayStart(Listener):
    def started(self, *what):
        pytest.fail("a row started")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("gtp2", {}, "Did you mean 'gpt2'"),
        ("./missing", {}, "does not exist"),
        (user("linear").removesuffix(":linear"), {}, "for the script to decide"),
        (user("linaer"), {}, "Did you mean 'linear'"),
        ("no_such_package.models:build", {}, "No module named 'no_such_package'"),
        (user("needs_argument"), {}, "--set depth=VALUE"),
        (user("linear"), {"set": "widht=3"}, "Did you mean 'width'"),
        (user("linear"), {"seq": "8,16"}, "no parameter named seq"),
        (user("linear"), {"attention": "sdap"}, "Did you mean 'sdpa'"),
        (user("linear"), {"device": "cuda:99"}, "--device cuda:99"),
        (user("linear"), {"optimizer": "adamww"}, "Did you mean 'adamw'"),
        (user("linear"), {"optimizer_arg": "wieght_decay=0"}, "Did you mean 'weight_decay'"),
        (user("linear"), {"optimizer_arg": "lr=-1"}, "Invalid learning rate"),
        (user("linear"), {"optimizer_arg": "fused=true"}, "--optimizer-impl fused"),
        ("mini-gpt2", {"precision": "bf16"}, "bf16-mixed .* or bf16-true"),
        ("mini-gpt2", {"compile": "reduce-overhed"}, "--compile: .*Did you mean 'reduce-overhead'"),
        ("mini-gpt2", {"attention": "sdpa:flsh"}, "Did you mean 'flash'"),
        ("mini-gpt2", {"attention": "flash_attention2"}, "Did you mean 'flash_attention_2'"),
        ("mini-gpt2", {"batch": "4,0"}, "--batch: 0 is out of range"),
        ("mini-gpt2", {"batch": 2.5}, "not a whole number"),
        ("mini-gpt2", {"batch": range(1, 100), "seq": range(2, 100)}, "the limit is 2,000"),
        ("mini-gpt2", {"batch": range(1, 10**30)}, "the limit is 2,000"),
        ("mini-gpt2", {"seq": "2,048"}, "For one, write 2048"),
        ("mini-gpt2", {"seq": "1.000"}, "not a whole number"),
        ("mini-gpt2", {"set": "n_layer=1000000"}, "n_layer is 1,000,000, and the limit is 2,000"),
        ("mini-gpt2", {"set": "n_layer=-1"}, "must not be below 0"),
        ("mini-gpt2", {"set": "a=" + "[" * 33 + "]" * 33}, "the limit is 32 levels"),
        ("mini-gpt2", {"set": "a=" + "[" * 9999 + "]" * 9999}, "the limit is 32 levels"),
        ("mini-gpt2", {"set": "a=caf\udce9"}, "not valid UTF-8"),
        ("mini-gpt2", {"out": "~nobody-at-all/r.json"}, "does not exist"),
        ("mini-gpt2", {"config": "/dev/zero"}, "limit for such a file is 1.00 MB"),
        (f"{ROOT}/examples/convnet.py:build", {"set": "channels_last=off"}, "must be true or false"),
        ("mini-gpt2", {"seq": "128,2048"}, "beyond the 1024 positions .* Use --seq 1024"),
        ("mini-gpt2", {"set": "n_layers=1"}, "Did you mean 'n_layer'"),
        ("mini-gpt2", {"set": "n_head=5"}, "divisible"),
        ("mini-gpt2", {"set": "activation_function=gleu"}, "Did you mean 'gelu'"),
        ("mini-gpt2", {"set": "dtype=float16"}, "--precision"),
        ("mini-gpt2", {"weights": "pretrained"}, "no pretrained weights"),
        ("mini-gpt2", {"phases": "forward", "optimizer": "adam,sgd"}, "identical rows"),
        ("mini-llama", {"train": "only:k_prj"}, "Did you mean 'k_proj'"),
        ("mini-llama", {"train": "lora"}, "Did you mean 'lora:16'"),
        ("mini-gpt2", {"out": "/no/such/folder/r.json"}, "does not exist"),
        ("mini-gpt2", {"out": "/proc/r.json"}, "--out /proc/r.json"),
        ("mini-gpt2", {"out": "."}, "not a regular file"),
        ("mini-gpt2", {"resume": True}, "--resume needs --out"),
    ],
)
def test_refused_before_any_work(run, model, options, message):
    with pytest.raises(UsageError, match=message):
        run(model, listener=NoRowMayStart(), **options)


@pytest.mark.parametrize(
    ("function", "message"), [("just_a_model", "It returned Linear"), ("vector_loss", r"shape \(8, 64\)")]
)
def test_a_function_that_returns_the_wrong_thing_is_bad_input(run, tmp_path, function, message):
    with pytest.raises(UsageError, match=message):
        run(user(function), out=tmp_path / "r.json")
    assert not list(tmp_path.iterdir())


def test_a_config_file_is_read_as_people_save_it_and_flags_win(tmp_path):
    text = "Model: mini-gpt2\nbatch: 2\ncheckpointing: [off, on]\ncompile: off\ntime-limit: 1e2\nrounds: 5\n"
    text += "optimizer_arg: {lr: 1e-4, eps: 1e-6}\nseq:\n"
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    request = make_request([], {"config": tmp_path / "c.yaml", "rounds": "2", "optimizer_arg": ["eps=0.1"]})
    assert [model.name for model in request.models] == ["mini-gpt2"]
    assert (request.settings.rounds, request.settings.time_limit) == (2, 100)
    assert request.axes == {
        "batch": [2],
        "checkpointing": ["off", "on"],
        "compile": ["off"],
        "optimizer_arg": [{"lr": 1e-4, "eps": 0.1}],
    }


def test_numbers_in_a_config_file_mean_what_they_say(tmp_path):
    text = "batch: 010\nsteps: 1e2\noptimizer_arg: {lr: [1e-4, 3E-4]}\nset: {day: 2024-13-01, n: [1_000]}\n"
    (tmp_path / "c.yaml").write_text(text, encoding="utf-16")
    request = make_request(["gpt2"], {"config": tmp_path / "c.yaml"})
    assert (request.settings.steps, request.axes["batch"]) == (100, [10])
    assert request.axes["optimizer_arg"] == [{"lr": 1e-4}, {"lr": 3e-4}]
    assert request.axes["set"] == [{"day": "2024-13-01", "n": 1000}]


@given(
    st.dictionaries(
        st.sampled_from(["models", *COMMANDS["run"].axes, *COMMANDS["run"].settings]), json_values, max_size=2
    )
)
def test_any_config_file_is_read_or_refused_with_a_usage_error(tmp_path_factory, options):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(yaml.safe_dump({"models": "gpt2", **options}))
    try:
        request = make_request([], {"config": path})
    except UsageError as error:
        assert str(error)
    else:
        assert request.axes.keys() == {name for name in options.keys() & AXES if options[name] is not None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("atention: sdpa", "Did you mean 'attention'"),
        ("batch: [1", "not valid YAML"),
        ("\n", "is empty"),
        ("- a", "must hold lines"),
        ("batch: many", "batch in .*c.yaml"),
        ("batch: [1", "It may be cut short"),
        ("batch: 1\nseq: 8\nbatch: 2", "gives batch twice: see line 3"),
        ("time-limit: 1\nTime_Limit: 2", "gives time_limit twice"),
        ("models: @suite:hf", "starts with @ in quotes"),
        ("seq: 1:30", "not a whole number"),
        ("batch: !!int x", "not valid YAML"),
        ("set: &a {x: *a}", "nested too deeply"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "100,000"),
        ("batch: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        make_request(["gpt2"], {"config": tmp_path / "c.yaml"})
