"""Files as people really save them give the same rows as a clean file, or an error that names the cause."""

import csv
import gzip
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from tests.support import tiny
from tests.support.sequences import prepared
from torchtune_neuron import UserError
from torchtune_neuron.data import preview
from torchtune_neuron.data.encoding import encoder as encoding
from torchtune_neuron.data.readers import rows

ROWS = [
    {"prompt": "007", "completion": "null"},
    {"prompt": 'a "quoted", two-line\ncell; é', "completion": "NA"},
    {"prompt": "None", "completion": "1.50"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("prompt", "completion"), ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=ending).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


@pytest.fixture
def texts(model_of):
    def read(source, **settings):
        job = prepared(model=model_of(), dataset=source, **settings)
        return [job.chat_format.tokenizer.decode(record["input_ids"]) for record in preview.records(job.data.train)]

    return read


def rendered(row):
    return f"<bos><|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n{row['completion']}<|im_end|>\n"


CLEAN = [rendered(row) for row in ROWS]
VARIANTS = {
    "a.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("}\n", "}\r\n\r\n"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "array.jsonl": "\ufeff" + json.dumps(ROWS, indent=1),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "unused columns.jsonl": "".join(
        json.dumps(row | {"id": value}) + "\n" for row, value in zip(ROWS, (1, "a", [{}]), strict=True)
    ),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "excel.CSV": "\ufeff" + table(";", ("Prompt", " COMPLETION "), "\r\n") + ";\r\n\r\n",
    "titled.csv": "Support tickets, March\n\n" + table(),
    "spaced.csv": 'prompt, completion\n007, null\n"a ""quoted"", two-line\ncell; é", "NA"\nNone, 1.50\n',
    "hinted.csv": "sep=;\n" + table(";"),
    "a.jsonl.gz": JSONL,
    "close title.csv": "Support tickets, March\n" + table(),
    "title like a column.csv": "Text\n" + table(),
    "padded title.csv": "Tickets,\nExported,today\nBy,us\n,\n" + table(),
    "a.csv.gz": table(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_gives_the_clean_result(texts, tmp_path, name):
    content = VARIANTS[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert texts(tmp_path / name) == CLEAN


def test_parquet_saved_datasets_folders_globs_and_slices(texts, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    datasets.DatasetDict(
        train=datasets.Dataset.from_list(ROWS), test=datasets.Dataset.from_list(ROWS[:1])
    ).save_to_disk(tmp_path / "saved")
    (tmp_path / "folder").mkdir()
    for name, part in {"part-0": ROWS[:2], "part-1": ROWS[2:], "test": ROWS[:1]}.items():
        tiny.write_rows(tmp_path / "folder" / f"{name}.jsonl", part)
    for source in ("a.parquet", "saved", "folder", "folder/part-*.jsonl"):
        assert texts(tmp_path / source) == CLEAN, source
        assert texts(tmp_path / source, dataset__split="train[1:]") == CLEAN[1:]
        assert texts(tmp_path / source, dataset__split="train[:67%]") == CLEAN[:2]
    assert (
        texts(tmp_path / "saved", dataset__split="test")
        == texts(tmp_path / "folder", dataset__split="test")
        == CLEAN[:1]
    )


def test_a_hub_id_goes_through_datasets_at_a_pinned_revision(model_of, monkeypatch):
    calls = []
    monkeypatch.setattr("huggingface_hub.dataset_info", lambda name: type("Info", (), {"sha": "abc123"}))
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda *given, **options: calls.append((given, options)) or datasets.Dataset.from_list(ROWS),
    )
    job = prepared(model=model_of(), dataset={"source": "some/rows", "name": "small", "split": "train[:3]"})
    assert calls == [(("some/rows", "small"), {"split": "train[:3]", "revision": "abc123"})]
    assert (len(job.data.train), job.config.dataset.revision) == (3, "abc123")


def rows_from_code(tokenizer, word):
    yield {"input_ids": tokenizer.encode(word)}


def test_rows_can_come_from_code(texts):
    assert texts({"_component_": "tests.data.readers.test_sources.rows_from_code", "word": "cat dog"}) == ["cat dog"]


def test_text_is_split_so_that_each_token_is_predicted_once(model_of, tmp_path):
    """The text gets one BOS and one EOS, even though it already has them."""
    text = " ".join(tiny.WORDS * 9)
    (tmp_path / "a.txt").write_text(f"<bos>{text}<eos>")
    job = prepared(model=model_of(), dataset=tmp_path / "a.txt", max_seq_len=25)
    records = list(preview.records(job.data.train))
    predicted = [
        token for each in records for token, trained in zip(each["input_ids"], each["trained"], strict=True) if trained
    ]
    assert records[0]["input_ids"][0] == 0
    assert predicted == [*job.chat_format.tokenizer.encode(text), 1]
    assert max(len(each["input_ids"]) for each in records) == 25


ASKS_FOR_A_MAPPING = "dataset.columns.prompt=Ask dataset.columns.completion=Reply"
TWO_HEADERS = r"could each be the header. To use line 1, map its columns \['Ask', 'Reply'\] with dataset.columns"
BROKEN = {
    "a.jsonl": (JSONL + '\n{"prompt": "x", "completion": \n', "a.jsonl, line 5: invalid JSON"),
    "b.jsonl": (JSONL + '{"prompt": "x", "completion": null}\n', "line 4: 'completion' is null"),
    "c.json": (json.dumps([*ROWS, 7], indent=1), r"line 14 \(item 4\): a row must be an object"),
    "d.json": (json.dumps(ROWS)[:-1], "the array is never closed"),
    "e.csv": (table() + "a,b,c\n", "line 6: 3 cells under 2 columns"),
    "f.csv": ("prompt,Prompt,completion\na,b,c\n", "two columns are named"),
    "g.csv": (table().encode("cp1252"), "line 3: .* not valid UTF-8"),
    "h.csv": (table().encode("utf-16"), "UTF-16"),
    "i.jsonl": (
        '{"frage": "a", "antwort": "b"}',
        r"\['frage', 'antwort'\] .*\n  dataset.columns.prompt=frage dataset.columns.completion=antwort",
    ),
    "r.tsv": ("Ask\tReply\nHi\tHello\nWhat can I send?\tPhotos, text, and audio.\na\tb\n", ASKS_FOR_A_MAPPING),
    "s.csv": ("Ask;Reply\nWhich fields?;id,prompt,completion\na;b\n", TWO_HEADERS),
    "t.csv": ("Ask,Reply\nFormat,text\na,b\n", TWO_HEADERS),
    "u.csv": ("Ask,Reply\nHi,Hello\nquestion,answer\na,b\n", TWO_HEADERS),
    "v.tsv": ('Ask\tReply\nShow one\t"Here:\nprompt,completion\na,b"\n', TWO_HEADERS),
    "w.csv": ("text\nHello\nPhotos, text, and audio.\n", "line 3: 3 cells under 1 columns"),
    "x.json": (pandas.DataFrame(ROWS, index=list("abc")).to_json(), "orient='records'"),
    "y.json": (json.dumps(pandas.DataFrame(ROWS).to_dict("list")), "orient='records'"),
    **{
        f"{orient}.json": (pandas.DataFrame(ROWS).to_json(orient=orient), "orient='records'")
        for orient in ("columns", "index", "split", "table")
    },
    "j.jsonl": ("\n", "has no rows"),
    "k.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "not a valid gzip file"),
    "l.parquet": (b"PAR1", "not a valid Parquet file"),
    "m.xlsx": (b"PK", "not a valid Excel workbook"),
    "m.ods": (b"PK", "Cannot detect the format"),
    "n.jsonl": ('{"text": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "nested deeper than the limit of 64"),
    "o.jsonl": ('{"text": ' + "[" * 1_000_000, "nested deeper"),
    "p.jsonl": ('{"input_ids": [1, 2, 9999]}', "9999 is outside the vocabulary"),
    "q.jsonl": (json.dumps({"messages": tiny.chat(*"a" * 2002)}), "limit of 2,000"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_names_its_line_and_cause(texts, tmp_path, name):
    content, message = BROKEN[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        texts(tmp_path / name)


def test_a_row_past_the_size_limit_is_refused(texts, tmp_path):
    (tmp_path / "a.jsonl").write_text(JSONL + json.dumps({"text": "a" * rows.MAX_ROW_CHARACTERS}))
    with pytest.raises(UserError, match="line 4: the row is longer than the limit"):
        texts(tmp_path / "a.jsonl")


def test_broken_rows_can_be_skipped_up_to_a_share(texts, tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text("oops\n" + JSONL + "{}\n")
    assert texts(tmp_path / "a.jsonl", on_bad_row="skip", max_lost_share=0.5) == CLEAN
    assert "2 rows dropped: broken (first: " in caplog.text
    with pytest.raises(UserError, match=r"2 of 5 rows cannot be trained on.*raise max_lost_share"):
        texts(tmp_path / "a.jsonl", on_bad_row="skip", max_lost_share=0.2)


def test_concurrent_runs_tokenize_once_and_never_get_stale_tokens(texts, tmp_path, monkeypatch):
    file, calls, write = tmp_path / "a.jsonl", [], encoding.Encoder.write
    monkeypatch.setattr(encoding.Encoder, "write", lambda *arguments: calls.append(write(*arguments)))
    file.write_text(JSONL)
    assert texts(file) == texts(file) == CLEAN
    before = file.stat()
    file.write_text(JSONL.replace("007", "008"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with ThreadPoolExecutor(3) as pool:
        assert all("008" in each[0] for each in pool.map(texts, [file] * 3))
    assert len(calls) == 2
    assert "cat" in texts(file, dataset__system_prompt="cat")[0]
    assert "User:" in texts(file, chat_template="plain")[0]


def test_mixtures_validation_and_order(model_of, chats, tmp_path):
    small = tiny.write_rows(tmp_path / "small.jsonl", ROWS)
    mixture = [{"source": str(chats), "weight": 0.5}, {"source": str(small), "weight": 3}]
    job = prepared(model=model_of(), dataset=mixture, epochs=2)
    epochs = [
        [index for batch in job.batches if batch.epoch == epoch for index in batch.samples.tolist()] for epoch in (0, 1)
    ]
    assert [len({index for index in each if index < 22}) for each in epochs] == [11, 11]
    assert sorted(index for index in epochs[0] if index >= 22) == [22] * 3 + [23] * 3 + [24] * 3
    assert epochs[0] != epochs[1]

    data = prepared(model=model_of(), dataset=chats, dataset_val=0.25).data
    assert sorted([*data.train.rows, *data.validation.rows]) == list(range(22))
    assert len(data.validation) == 6
    in_order = prepared(model=model_of(), dataset=chats, shuffle=False).batches
    assert [index for batch in in_order for index in batch.samples] == list(range(22))


def test_every_skipped_line_is_counted(texts, tmp_path, caplog):
    (tmp_path / "a.csv").write_text("Tickets\nof March\n" + table() + table())
    assert texts(tmp_path / "a.csv") == CLEAN * 2
    assert "2 rows skipped: it is above the header" in caplog.text
    assert "1 row skipped: it repeats the header" in caplog.text


def test_a_folder_leaves_out_only_its_notes(texts, tmp_path, caplog):
    (tmp_path / "licenses").mkdir()
    for name, row in zip(("License_questions.jsonl", "licenses/a.jsonl", "readme.jsonl"), ROWS, strict=True):
        tiny.write_rows(tmp_path / name, [row])
    for name in ("README.md", "LICENSE-MIT.txt", "licence.txt", "notes.txt"):
        (tmp_path / name).write_text("no data")
    assert texts(tmp_path) == CLEAN
    assert "not read as data: LICENSE-MIT.txt, README.md, licence.txt, notes.txt" in caplog.text


def test_a_mapped_column_must_be_in_some_row(texts, tmp_path):
    file = tiny.write_rows(tmp_path / "a.jsonl", [ROWS[0], ROWS[1] | {"Persona": "cat"}])
    assert "cat" in texts(file, dataset__columns={"system": "persona"})[1]
    with pytest.raises(UserError, match=r"columns.system is 'Persnoa', but no row .* Did you mean 'Persona'"):
        texts(file, dataset__columns={"system": "Persnoa"})


@pytest.mark.parametrize("name", ["tokens", "samples", "report.json"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 3], lambda data: bytes(len(data))])
def test_a_damaged_cache_is_rebuilt(texts, tmp_path, monkeypatch, name, damage):
    monkeypatch.setenv("TORCHTUNE_NEURON_CACHE", str(tmp_path / "cache"))
    texts(file := tiny.write_rows(tmp_path / "a.jsonl", ROWS))
    (stored,) = tmp_path.glob(f"cache/data/*/{name}")
    stored.write_bytes(damage(stored.read_bytes()))
    assert texts(file) == CLEAN


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"max_steps": 10**15}, "Lower max_steps"),
        ({"epochs": 10**9}, "Lower epochs"),
        ({"dataset.weight": 1e12}, "weight"),
    ],
    ids=str,
)
def test_a_run_past_the_limits_is_refused(model_of, chats, settings, named):
    with pytest.raises(UserError, match=f"limit.*{named}|{named}.*limit"):
        prepared(model=model_of(), dataset=chats, **settings)
    assert prepared(model=model_of(), dataset=chats, max_steps=10**15, epochs=2).batches.total_steps == 8
