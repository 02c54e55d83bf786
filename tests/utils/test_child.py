"""A child process, whose failures come back as data."""

import pytest

from torchtune_neuron.utils.child import TUNE, Child


@pytest.fixture
def program(tmp_path, monkeypatch):
    def write(text):
        (tmp_path / "program.py").write_text(text, encoding="utf-8")
        monkeypatch.chdir(tmp_path)
        return "program"

    return write


def test_the_error_message_of_tune_comes_back_intact():
    printed = []
    with Child(TUNE, ["cp", "error: none", "."], on_stderr=printed.append) as child:
        assert child.wait() == 2
        (message,) = child.failures()
    assert "'error: none'" in message
    assert "".join(printed).endswith(f"error: {message}\n")


def test_printed_text_is_relayed_and_is_never_taken_for_a_failure(program):
    module = program("import sys; sys.stderr.buffer.write(('error: ' + '字' * 100_000).encode()); sys.exit(3)")
    printed = []
    with Child(module, [], on_stderr=printed.append) as child:
        assert (child.wait(), child.failures()) == (3, [])
    assert "".join(printed) == "error: " + "字" * 100_000


def test_ctrl_c_lets_the_child_finish_saving(program, tmp_path):
    module = program(
        "import pathlib, signal, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "sys.stderr.write('ready\\n')\n"
        "signal.sigtimedwait([signal.SIGTERM], 60) and pathlib.Path('saved').touch()\n"
    )

    def interrupt(text):
        raise KeyboardInterrupt

    with Child(module, [], on_stderr=interrupt) as child:
        with pytest.raises(KeyboardInterrupt):
            child.wait()
        assert (tmp_path / "saved").exists()
