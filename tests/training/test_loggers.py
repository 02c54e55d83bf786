"""Each logger's own client reads back the same losses as metrics.jsonl has."""

import json

import pytest

from tests.support.running import column, train


def test_tensorboard_mlflow_and_wandb(model_of, chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MLflow's default store is mlflow.db there
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import mlflow
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = tmp_path / "run"
    lines = train(
        run, model=model_of(), dataset=chats, dataset_val=0.2, metric_logger=["tensorboard", "mlflow", "wandb"]
    )
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    (journal,) = run.glob("wandb/offline-run-*/*.wandb")
    for name in ("loss", "val_loss"):
        expected = column(lines, f"initial_{name}") + column(lines, name)
        assert [event.value for event in board.Scalars(name)] == pytest.approx(expected)
        history = mlflow.MlflowClient().get_metric_history((run / ".mlflow_run").read_text(), name)
        assert [each.value for each in history] == expected
        assert all(json.dumps(value).encode() in journal.read_bytes() for value in expected)
