"""Nothing is uploaded and no tracker gets a run, while downloads are cached as usual."""

import pytest
from protecting import contents, fill, run_plainly, run_protected


def test_nothing_is_uploaded(project, server):
    script = """
    import huggingface_hub as hub

    def attempt(call, *args, **kwargs):
        try:
            return call(*args, **kwargs)
        except Exception as error:
            return error

    print(getattr(attempt(hub.create_repo, "me/model", token="t"), "repo_id", None))
    attempt(hub.upload_file, path_or_fileobj=b"x", path_in_repo="x", repo_id="me/model", token="t")
    attempt(hub.HfApi(token="t").pause_space, "me/space")
    attempt(hub.HfApi(token="t").delete_repo, "me/model")
    """
    fill(project, {"train.py": script})
    assert run_protected(project) == "me/model\n"
    assert server.requests == []
    run_plainly(project)
    assert len([method for method, _ in server.requests if method != "GET"]) >= 4


@pytest.mark.parametrize("cache_dir", [None, "models"])
def test_a_download_is_kept_for_the_next_process(project, server, cache_dir):
    script = f"""
    import huggingface_hub as hub
    print(open(hub.hf_hub_download("me/model", "weights.txt", cache_dir={cache_dir!r})).read())
    """
    fill(project, {"train.py": script})
    assert run_protected(project, changes=bool(cache_dir)) == run_protected(project) == "1234\n"
    assert [path for method, path in server.requests if method == "GET" and "weights" in path] == [
        "/me/model/resolve/main/weights.txt"
    ]


def test_the_script_itself_cannot_change_a_cache_folder(project, monkeypatch):
    shared = project.with_name("shared")
    fill(shared, {"checkpoints/last": "old"})
    monkeypatch.setenv("HF_DATASETS_CACHE", str(shared))
    script = """
    import os, helper
    os.chdir(os.environ["HF_DATASETS_CACHE"])
    open("checkpoints/last", "w").write("new")
    os.rename("checkpoints", "older")
    print(open("older/last").read())
    """
    fill(project, {"train.py": script, "helper.py": ""})
    before = contents(shared)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    assert run_protected(project) == "new\n"
    assert contents(shared) == before
    assert [path.name.partition(".")[0] for path in project.glob("__pycache__/*")] == ["helper"]


def test_trackers_accept_any_call_and_keep_the_hyperparameters(project, server, trackers):
    script = """
    import argparse, os, weakref
    import aim, comet_ml, mlflow.pytorch, neptune, swanlab, trackio
    from clearml import Task
    from mlflow.tracking import MlflowClient

    class Client(MlflowClient):
        run: neptune.Run | None = None

    @mlflow.trace
    def loss():
        return {0.5}

    with mlflow.start_run() as run:
        os.makedirs(os.path.join("out", run.info.run_id))
        comet_ml.Experiment().log_metric("loss", logged := loss())
    neptune.init_run()["loss"].append(logged)
    held = weakref.ref(logged)
    del logged
    trackio.init(project="p", config={"batch": 8})
    run = swanlab.init(config=argparse.Namespace(batch=4))
    print(Task.init().connect({"batch": 16})["batch"], trackio.config["batch"], run.config.batch)
    print(held(), aim.OWN, mlflow.__version__)
    """
    fill(project, {"train.py": script, "aim.py": "OWN = 'mine'"})
    assert run_protected(project) == "16 8 4\nNone mine 3.50.0\n"
    assert server.requests == []
    fill(project, {"train.py": "import mlflow"})
    run_plainly(project)
    assert len(server.requests) == 1


@pytest.mark.slow
def test_wandb_gets_no_run_even_if_the_script_asks_for_one(project, server):
    script = """
    import os
    os.environ["WANDB_MODE"] = "online"
    import wandb
    wandb.login(key="k" * 40)
    with wandb.init(project="p", mode="online", config={"batch": 8}) as run:
        wandb.log({"loss": 1})
        print(wandb.config.batch, run.disabled)
    """
    fill(project, {"train.py": script})
    assert run_protected(project) == "8 True\n"
    assert server.requests == []
