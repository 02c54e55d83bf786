from matplotlib.figure import Figure

from torchtune_neuron.training.curves import draw_curves


def test_a_label_has_one_colour_and_one_entry_in_the_legend(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *words, **named: figures.append(figure))
    draw_curves({"loss": {"a": {1: 3, 2: 2}, "_b": {1: 4}}, "lr": {"_b": {1: 0.1}}}, tmp_path / "curves.png")
    ((loss, lr),) = (figure.axes for figure in figures)
    assert loss.lines[0].get_xydata().tolist() == [[1, 3], [2, 2]]
    assert loss.lines[0].get_color() != loss.lines[1].get_color() == lr.lines[0].get_color()
    assert [text.get_text() for text in figures[0].legends[0].texts] == ["a", "_b"]
