"""Which files of a folder, and which split of a dataset, are read."""

import json
import logging
import shutil

import datasets
import pytest

from torchtune_neuron import UserError
from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.readers.sources import open_source

SHARD = "data/{}-00000-of-00001-0a1b2c.parquet"


def chosen(folder, names, split=None, **purpose):
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    source = open_source(DatasetSection(source=str(folder), split=split), None, **purpose)
    return " ".join(str(file.relative_to(folder)) for file in source.files)


@pytest.mark.parametrize(
    ("wanted", "left_out"),
    [
        ("billing.jsonl blood_faq.jsonl blood_test_faq.jsonl training_tips.jsonl", ""),
        ("tickets.xlsx", "notes.txt README.md"),
        ("tickets.csv", "tickets.xlsx tickets.xls logo.png"),
        ("train.jsonl", "testset.jsonl notes.txt"),
        ("train.jsonl.gz", "TestData.csv held_out.jsonl dev2.jsonl validation_matched.jsonl"),
        ("gsm8k_train.jsonl", "gsm8k_test.jsonl"),
        ("tickets.csv", "tickets_test.csv"),
        ("part-0.jsonl part-1.jsonl", "test.jsonl"),
        ("train/a.jsonl train/blood_test.jsonl", "test/a.jsonl"),
        (SHARD.format("train_sft"), SHARD.format("test_sft")),
        ("wiki.train.txt", "wiki.test.txt wiki.valid.txt"),
        ("train.txt", "notes.txt"),
        ("blood_test.txt intro.md notes.txt training.md", "README.md"),
    ],
)
def test_only_what_is_plainly_another_split_or_a_note_is_left_out(tmp_path, caplog, wanted, left_out):
    caplog.set_level(logging.INFO, "torchtune_neuron")
    assert chosen(tmp_path, f"{wanted} {left_out}") == wanted
    assert all(name in caplog.text for name in left_out.split())


@pytest.mark.parametrize(
    ("sure", "doubtful"),
    [
        ("train.jsonl", "extra.jsonl"),
        ("faq.jsonl", "blood_test.jsonl"),
        ("faq.jsonl", "dev_faq.jsonl"),
        ("math_train.jsonl", "my_test_questions.jsonl"),
        ("faq.jsonl", "manual.txt"),
        ("faq.jsonl", "tickets.xlsx"),
        ("faq.jsonl", "tickets.xls"),
        ("train.csv", "train.jsonl"),
    ],
)
def test_a_doubtful_file_is_refused_by_name(tmp_path, sure, doubtful):
    with pytest.raises(UserError, match=f": {doubtful} may .*For example: .*{sure}"):
        chosen(tmp_path, f"{sure} {doubtful}")


@pytest.mark.parametrize(
    ("names", "for_validation", "for_scoring"),
    [
        ("train.jsonl val.jsonl testset.jsonl notes.txt", "val.jsonl", "testset.jsonl"),
        ("rows.jsonl test.jsonl", "test.jsonl", "test.jsonl"),
        ("train.csv dev.xlsx", "dev.xlsx", "dev.xlsx"),
        ("a.jsonl b.jsonl", "a.jsonl b.jsonl", "a.jsonl b.jsonl"),
    ],
)
def test_validation_and_scoring_choose_a_folders_held_out_split(tmp_path, names, for_validation, for_scoring):
    assert chosen(tmp_path, names, held_out=True) == for_validation
    assert chosen(tmp_path, names, "[:5]", held_out=True, to_score=True) == for_scoring


@pytest.mark.parametrize("name", ["metadata.json", "dataset-metadata.json", "train_stats.json", "config.json"])
@pytest.mark.parametrize("data", ["train.jsonl", "faq.csv", "manual.txt"])
def test_a_json_object_that_describes_the_data_is_left_out(tmp_path, name, data):
    (tmp_path / name).write_text('{"name": "tickets", "rows": 2}')
    assert chosen(tmp_path, "") == name
    assert chosen(tmp_path, data) == data


def test_a_metadata_file_that_contains_rows_is_not_left_out(tmp_path):
    (tmp_path / "metadata.json").write_text('[{"text": "red"}, {"text": "blue"}]')
    assert chosen(tmp_path, "faq.jsonl") == "faq.jsonl metadata.json"


def test_a_folder_with_only_a_training_split_is_held_out_only_on_purpose(tmp_path):
    with pytest.raises(UserError, match=r"no test or validation split.*dataset_val\.split=train"):
        chosen(tmp_path, "train.jsonl", held_out=True)
    assert chosen(tmp_path, "", "train", held_out=True) == "train.jsonl"


@pytest.mark.parametrize("kind", ["saved", "hub", "hub stream"])
def test_validation_and_scoring_choose_a_datasets_held_out_split(tmp_path, monkeypatch, caplog, kind):
    caplog.set_level(logging.INFO, "torchtune_neuron")
    load = datasets.load_dataset
    monkeypatch.setattr("torchtune_neuron.data.readers.arrow_source._hub_revision", lambda name: None)

    def texts(splits, split=None, **purpose):
        files = {name: tmp_path / f"{name}.jsonl" for name in splits.split()}
        for name, file in files.items():
            file.write_text("".join(json.dumps({"text": f"{name} {number}"}) + "\n" for number in (1, 2)))

        def from_files(*names, revision=None, **options):
            paths = {name: str(file) for name, file in files.items()}
            return load("json", data_files=paths, cache_dir=str(tmp_path / "cache"), **options)

        monkeypatch.setattr(datasets, "load_dataset", from_files)
        if kind == "saved":
            from_files().save_to_disk(tmp_path / splits)
        name = str(tmp_path / splits) if kind == "saved" else "org/rows"
        source = open_source(DatasetSection(source=name, split=split, streaming="stream" in kind), None, **purpose)
        return [row.values["text"] for _, row in source.rows(None, None)]

    assert texts("train validation test", held_out=True) == ["validation 1", "validation 2"]
    assert "using split 'validation'" in caplog.text
    assert texts("train validation test", "[:1]", held_out=True, to_score=True) == ["test 1"]
    assert texts("train_sft test_sft", held_out=True)[0] == "test_sft 1"
    with pytest.raises(UserError, match="no test or validation split"):
        texts("train", held_out=True)


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_fingerprint_depends_only_on_the_content(tmp_path, is_saved):
    def written(name, text):
        rows = datasets.Dataset.from_list([{"text": text}])
        if is_saved:
            rows.save_to_disk(tmp_path / name)
        else:
            rows.to_json(tmp_path / name / "rows.jsonl")
        return tmp_path / name

    folders = written("a", "red"), shutil.copytree(tmp_path / "a", tmp_path / "moved"), written("b", "tan")
    first, moved, other = (open_source(DatasetSection(source=str(each)), None).fingerprint() for each in folders)
    assert first == moved != other
