"""The contents of a run's folder, and its logs across a resume."""

import pytest

from torchtune_neuron.checkpoint.run_folder import RunFolder


def steps(log):
    return [line["step"] for line in log.lines()]


@pytest.fixture
def killed(tmp_path):
    run = RunFolder(tmp_path / "killed")
    run.path.mkdir()
    for log in (run.metrics, run.val_answers):
        log.append({"step": step} for step in (1, 2, 3))
    return run


def test_a_resume_drops_the_lines_after_its_checkpoint_from_every_log(killed):
    killed.rewind_logs(2, killed.checkpoint(2))
    assert steps(killed.metrics) == steps(killed.val_answers) == [1, 2]
    assert not killed.rollouts.file.exists()


def test_resuming_into_a_new_folder_copies_the_earlier_runs_log_lines(killed, tmp_path):
    run = RunFolder(tmp_path)
    run.metrics.file.touch()  # by an attempt that ended before its first step
    run.rewind_logs(2, killed.checkpoint(2))
    assert steps(run.metrics) == steps(run.val_answers) == [1, 2]
    assert steps(killed.metrics) == [1, 2, 3]


def test_checkpoints_are_in_order_of_step_and_leave_out_other_folders(tmp_path):
    for name in ("step_10", "step_9", "step_8.damaged", "epoch_1"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "prompting.json").touch()
    (tmp_path / "step_7").mkdir()
    assert list(RunFolder(tmp_path).checkpoints().items()) == [(9, tmp_path / "step_9"), (10, tmp_path / "step_10")]


def test_the_result_is_the_whole_model_if_there_is_one(tmp_path):
    assert RunFolder(tmp_path).result() is None
    for name in ("adapter", "final"):
        (tmp_path / name).mkdir()
        assert RunFolder(tmp_path).result() == tmp_path / name
