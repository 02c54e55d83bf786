from matplotlib.figure import Figure

from tests.support.tiny import write_rows
from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.cli import main
from torchtune_neuron.training.curves import draw_curves
from torchtune_neuron.training.storage.result import Result


def test_a_label_has_one_colour_and_one_entry_in_the_legend(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *words, **named: figures.append(figure))
    draw_curves({"loss": {"a": {1: 3, 2: 2}, "_b": {1: 4}}, "lr": {"_b": {1: 0.1}}}, tmp_path / "curves.png")
    ((loss, lr),) = (figure.axes for figure in figures)
    assert loss.lines[0].get_xydata().tolist() == [[1, 3], [2, 2]]
    assert loss.lines[0].get_color() != loss.lines[1].get_color() == lr.lines[0].get_color()
    assert [text.get_text() for text in figures[0].legends[0].texts] == ["a", "_b"]


def test_a_hundred_runs_take_a_row_each_and_only_the_best_few_are_named(tmp_path, monkeypatch, capsys):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *words, **named: figures.append(figure))
    for number in range(100):
        (run := tmp_path / f"lr-{number}" / "final").mkdir(parents=True)
        loss = 1 + abs(number - 60.2)
        (run.parent / "resolved.yaml").write_text(f"optimizer: {{lr: {number}}}")
        write_rows(run.parent / "metrics.jsonl", [{"step": 1, "loss": loss, "val_loss": loss, "initial_val_loss": 0.5}])
        Result(1, {"val_loss": loss}).write(RunFolder(run.parent))
    main(["compare", *map(str, tmp_path.iterdir()), f"--output={tmp_path / 'all.png'}"])
    header, *rows = capsys.readouterr().out.splitlines()
    assert len(rows) == 100
    assert max(map(len, [header, *rows])) < 120
    assert [row.split()[-1] for row in rows[:3]] == ["lr-60", "lr-61", "lr-59"]
    assert "1.2000 at 1" in rows[0]
    names = [text.get_text() for text in figures[0].legends[0].texts]
    assert (names[0], len(names), names[-1]) == ("lr-60", 9, "other runs")
