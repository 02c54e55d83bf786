"""Every shape of rows with images gives the same samples, and rows that would train wrongly are refused."""

import base64
import io
import os
import re
import shlex
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from zipfile import ZipFile

import datasets
import numpy as np
import openpyxl
import pytest
from openpyxl.drawing.image import Image as PastedImage

from tests.support import tiny
from tests.support.running import overrides, train
from tests.support.vision_models import image_chat, picture
from torchtune_neuron import UserError
from torchtune_neuron.cli import main
from torchtune_neuron.config import DistributedConfig, load_config
from torchtune_neuron.data.in_memory import with_rows_in_files
from torchtune_neuron.data.quality import quality_warnings
from torchtune_neuron.images import ImageSource
from torchtune_neuron.job.job import prepare


def png(seed):
    picture(seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


BASE64 = base64.b64encode(png(0)).decode()
URL = f"data:image/png;base64,{BASE64}"
PLAIN = {"prompt": "cat", "completion": "dog"}


@pytest.fixture(autouse=True)
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    for seed in range(12):
        (tmp_path / "pictures" / f"{seed}.png").write_bytes(png(seed))
    return tmp_path


@pytest.fixture
def read(vision_of, folder):
    """Returns a function that prepares rows, or the source that it is given."""

    def read(*rows, kind="chats or pairs", more=(), **settings):
        source = tiny.write_rows(folder / "rows.jsonl", rows) if rows else None
        given = overrides({"model": vision_of(), "dataset": source} | settings)
        return prepare(load_config(DistributedConfig, None, [*given, *more]), rows=kind)

    return read


def summary(found):
    """Returns each sequence as text, with each image as the number of its picture, and trained tokens in brackets."""
    job, data, _ = found
    texts = []
    for sequence in (each for index in range(len(data.train)) for each in data.train[index].sequences):
        words = [job.chat_format.tokenizer.decode([token]) for token in sequence.tokens.tolist()]
        words = [f"[{word}]" if weight else word for word, weight in zip(words, sequence.weights, strict=True)]
        for placed in sequence.images:
            assert not sequence.weights[placed.at].any()
            seed = next(seed for seed in range(12) if placed.image.source.open().tobytes() == picture(seed).tobytes())
            words[placed.at[0] : placed.at[-1] + 1] = [f"({seed})"] + [""] * int(placed.at[-1] - placed.at[0])
        text = re.sub(r"<[^>]*>|user|assistant|\s", "", "".join(words))
        texts.append(text.replace("][", "").replace("[]", ""))
    return texts


def asking(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": "dog"}]}


def sharegpt(question, answer="dog"):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}


CAT, FIRST, SECOND = {"type": "text", "text": "cat"}, "pictures/0.png", "pictures/1.png"
SHAPES = [
    {"messages": image_chat("cat", "dog"), "images": [FIRST]},
    {"messages": image_chat("cat", "dog"), "image": {"path": FIRST, "bytes": None}},
    {"prompt": image_chat("cat"), "completion": [{"role": "assistant", "content": "dog"}], "images": [FIRST]},
    {"prompt": [{"type": "image", "image": FIRST}, CAT], "completion": "dog"},
    PLAIN | {"image": FIRST, "image_url": "https://origin.invalid/0.png"},
    PLAIN | {"Image Path": "pictures\\0.png"},
    PLAIN | {"file_name": FIRST},
    PLAIN | {"Photo": f" {FIRST} "},
    PLAIN | {"image": BASE64},
    asking({"type": "image", "image": FIRST}, CAT) | {"images": [FIRST]},
    asking({"type": "image", "text": None, "index": 0}, CAT | {"image": None, "index": None}) | {"images": [URL]},
    asking({"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}, CAT),
    asking({"type": "input_image", "image_url": URL}, CAT) | {"file_name": "original.png"},
    asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, CAT),
    asking({"inline_data": {"mime_type": "image/png", "data": BASE64}}, {"text": "cat"}),
    {"messages": [{"role": "user", "content": "cat", "images": [BASE64]}, {"role": "assistant", "content": "dog"}]},
    {"instruction": "<image>cat", "input": "", "output": "dog", "images": [FIRST]},
    sharegpt("<image>\ncat") | {"id": "1", "image": FIRST},
]


def test_every_shape_gives_the_same_sample(read):
    assert summary(read(*SHAPES)) == ["(0)cat[dog]"] * len(SHAPES)


def test_several_images_keep_their_places(read):
    later = {"messages": image_chat("cat", "dog") + image_chat("cow", "hen")}
    swapped = asking({"type": "image", "index": 1}, CAT, {"type": "image", "index": 0})
    rows = [row | {"images": [FIRST, SECOND]} for row in (sharegpt("a<image>b<image>"), later, swapped, PLAIN)]
    rows += [PLAIN | {"image_2": FIRST, "image_1": SECOND}, PLAIN | {"images": f"{FIRST}; {SECOND}"}]
    rows += [PLAIN | {"images": str([FIRST, SECOND])}, PLAIN | {"images": []}]
    both = "(0)(1)cat[dog]"
    expected = ["a(0)b(1)[dog]", "(0)cat[dog](1)cow[hen]", "(1)cat(0)[dog]", both, "(1)(0)cat[dog]", both, both]
    assert summary(read(*rows)) == [*expected, "cat[dog]"]


def test_rows_of_each_method(read):
    pair = {"prompt": "cat", "chosen": "dog", "rejected": "hen", "image": FIRST}
    assert summary(read(pair, kind="pairs")) == summary(read(pair, kind="labelled")) == ["(0)cat[dog]", "(0)cat[hen]"]
    assert summary(read(PLAIN | {"image": FIRST, "label": False}, kind="labelled")) == ["(0)cat[dog]"]
    found = read(pair, kind="pairs with prompts")
    assert summary(found) == ["(0)[catdog]", "(0)cat[hen]"]
    chosen, rejected = found[1].train[0].sequences
    assert len(chosen.values["is_answer"]) == len(chosen.targets) > len(rejected.targets)
    assert summary(read(PLAIN | {"image": FIRST}, dataset__train_on="all")) == ["(0)[catdog]"]

    found = read({"prompt": "cat", "answer": "7", "image": URL}, kind="prompts")
    extra = found[1].train.extra(0)
    assert summary(found) == ["(0)cat"] and Path(file := extra["columns"]["images"][0]).read_bytes() == png(0)
    assert extra["prompt"] == [{"role": "user", "content": [{"type": "image", "image": file}, CAT]}]
    assert BASE64 not in str(extra)


def test_a_row_is_never_cut_within_an_image(read):
    row = {"messages": image_chat("cat", "dog") + image_chat("cow", "hen"), "images": [FIRST, SECOND]}
    first, second = read(row)[1].train[0].sequences[0].images
    assert summary(read(row, max_seq_len=int(second.at[3]))) == ["(0)cat[dog]"]
    with pytest.raises(UserError, match=r"no whole answer fits .* vision\.max_tokens"):
        read(row, max_seq_len=int(first.at[3]))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PLAIN | {"image": "0.png"}, r"0\.png does not exist.* dataset\.image_folder"),
        (PLAIN | {"image": "rows.jsonl"}, "not an image in a known format"),
        (PLAIN | {"image": URL[:400]}, "damaged or incomplete"),
        (PLAIN | {"Photo": "IMG_0001"}, "does not exist"),
        (PLAIN | {"image": 7}, "must be a path"),
        (sharegpt("<image><image>cat") | {"image": FIRST}, "2 placeholders for images, but 1 image"),
        ({"messages": image_chat("cat", "dog"), "images": [FIRST, SECOND]}, "1 placeholder for images, but 2 images"),
        ({"messages": image_chat("cat", "dog")}, "1 placeholder for images, but 0 images"),
        (sharegpt("<image>\ncat"), "has <image>, but the row has no image"),
        (sharegpt("cat", "<image>") | {"image": FIRST}, "message 2 is the assistant's and has an image"),
        (sharegpt("an <image> here"), "contains <image>, which stands for an image that is not there"),
        ({"text": "an <image> here"}, "contains <image>"),
        (sharegpt("\ufdd0cat") | {"image": FIRST}, "U.FDD0"),
        ({"input_ids": [5, 340, 6]}, "its ids have <image>"),
    ],
)
def test_a_bad_row_stops_the_run_or_is_skipped(read, row, message):
    with pytest.raises(UserError, match=f"line 2: .*{message}.*on_bad_row=skip"):
        read(SHAPES[0], row)
    assert summary(read(SHAPES[0], row, on_bad_row="skip")) == ["(0)cat[dog]"]


def test_a_tag_within_a_sentence_is_text_where_it_is_not_the_models_token(read, vision_of):
    assert not read(sharegpt("What does <image> do in SVG?"), model=vision_of("qwen3_vl"))[1].has_images
    with pytest.raises(UserError, match=r"contains <\|image_pad\|>"):
        read(sharegpt("<|image_pad|>cat") | {"image": FIRST}, model=vision_of("qwen3_vl"))


def advised(error):
    return shlex.split(re.search(r"(?:add:|set) (dataset\.\S+=.*?)(?:\. To ignore|\.?$)", str(error.value))[1])


def test_a_text_model_refuses_images(read, model_of):
    for row in (SHAPES[0], SHAPES[11], sharegpt("<image>cat") | {"images": [FIRST]}):
        with pytest.raises(UserError, match=r"This model takes no images\. Use SmolVLM"):
            read(row, model=model_of())
    with pytest.raises(UserError, match=r"'file_name' has an image.* use a model that takes images"):
        read(PLAIN | {"file_name": FIRST}, model=model_of())
    assert summary(read(PLAIN | {"image": FIRST}, model=model_of(), dataset__columns={"image": ""})) == ["cat[dog]"]


def test_a_column_of_another_name_is_not_ignored_in_silence(read):
    with pytest.raises(UserError, match="'Receipt' has an image") as error:
        read(row := PLAIN | {"Receipt": FIRST}, on_bad_row="skip")
    assert summary(read(row, more=advised(error))) == ["(0)cat[dog]"]
    with pytest.raises(UserError, match="'Receipt' has an image"):  # which is in another folder
        read(PLAIN | {"Receipt": "Scan 3.png"})
    for source in ("https://example.org/a.png", "It was typed up from the page in the file a.png"):
        assert summary(read(PLAIN | {"source": source})) == ["cat[dog]"]
    with pytest.raises(UserError, match=r"columns\.images is 'Recipe', but no row"):
        read(PLAIN, dataset__columns={"images": "Recipe"})


@pytest.mark.parametrize("column", ["back", "scan"])
def test_a_further_image_in_another_column_is_not_ignored_in_silence(read, column):
    with pytest.raises(UserError, match=f"'{column}' has a further image") as error:
        read(row := PLAIN | {"image": FIRST, column: "pictures/1.png"}, on_bad_row="skip")
    assert summary(read(row, more=advised(error))) == ["(0)cat[dog]"]
    for origin in (FIRST, "elsewhere.png"):
        assert summary(read(PLAIN | {"image": URL, column: origin})) == ["(0)cat[dog]"]


def test_paths_are_relative_to_the_data_file_or_to_image_folder(read, folder, monkeypatch):
    assert summary(read(PLAIN | {"image": "3.png"}, dataset__image_folder=folder / "pictures")) == ["(3)cat[dog]"]
    (folder / "cafe\u0301.png").write_bytes(png(4))
    assert summary(read(PLAIN | {"image": "caf\u00e9.png"})) == ["(4)cat[dog]"]
    for seed in (1, 2):  # the same rows, under the same relative name
        (own := folder / str(seed)).mkdir()
        (own / "a.png").write_bytes(png(seed))
        tiny.write_rows(own / "rows.jsonl", [PLAIN | {"image": "a.png"}])
        monkeypatch.chdir(own)
        assert summary(read(dataset="rows.jsonl")) == [f"({seed})cat[dog]"]


def test_spreadsheets(read, folder):
    table = [["Photo", "Question", "Answer"], [FIRST, "cat", "dog"], ["", "cow", "hen"]]
    (folder / "a.csv").write_text("".join(";".join(row) + "\r\n" for row in table))
    book = openpyxl.Workbook()
    for row in table:
        book.active.append(row)
    book.save(folder / "a.xlsx")
    for name in ("a.csv", "a.xlsx"):
        assert summary(read(dataset=folder / name)) == ["(0)cat[dog]", "cow[hen]"]


@pytest.mark.parametrize(
    "cell",
    [None, '<c r="C3" t="e" vm="1"><v>#VALUE!</v></c>', '<c r="C3" t="str"><f>_xlfn.DISPIMG("ID_1",1)</f><v>a</v></c>'],
    ids=["floating", "Excel", "WPS"],
)
def test_pictures_that_are_pasted_into_a_workbook_are_refused(read, folder, cell):
    book = openpyxl.Workbook()
    for row in (["Our receipts"], ["Question", "Answer", "Receipt"], ["cat", "dog", 7]):
        book.active.append(row)
    book.active.add_image(PastedImage(folder / FIRST), "D1")  # a logo
    book.create_sheet().add_image(PastedImage(folder / FIRST), "C3")
    book.save(folder / "logo.xlsx")
    assert summary(read(dataset=folder / "logo.xlsx")) == ["cat[dog]"]
    if cell:
        with ZipFile(folder / "logo.xlsx") as old, ZipFile(folder / "a.xlsx", "w") as new:
            for name in old.namelist():
                new.writestr(name, re.sub(rb'<c r="C3".*?</c>', cell.encode(), old.read(name)))
    else:
        book.active.add_image(PastedImage(folder / FIRST), "C3")
        book.save(folder / "a.xlsx")
    with pytest.raises(UserError, match=r"has pasted pictures.* put its name in a column"):
        read(dataset=folder / "a.xlsx", on_bad_row="skip")


@pytest.mark.parametrize("header", ["file_name,text", "file_name,label", "image,caption"])
def test_an_image_folder_with_captions_is_told_how_to_ask(read, folder, header):
    (folder / "pictures" / "metadata.csv").write_text(f"{header}\n2.png,dog\n3.png,hen\n")
    with pytest.raises(UserError, match="as the answer to a question") as error:
        read(dataset=folder / "pictures")
    found = summary(read(dataset=folder / "pictures", more=advised(error)))
    assert found == ["(2)Whatisinthisimage?[dog]", "(3)Whatisinthisimage?[hen]"]


def test_a_list_of_questions_and_answers_is_not_taken_for_a_caption(read):
    texts = [{"user": "cat", "assistant": "dog", "source": "VQA"}, {"user": "cow", "assistant": "hen", "source": "VQA"}]
    rows = [{"images": [FIRST], "texts": texts}, {"images": ["pictures/1.png"], "texts": texts[1:]}]
    with pytest.raises(UserError, match="'texts' lists questions and answers") as error:
        read(*rows)
    assert summary(read(*rows, more=advised(error))) == ["(0)cat[dog]cow[hen]", "(1)cow[hen]"]


def test_a_folder_for_each_label(read, folder):
    for seed, name in enumerate(["train/dog/a.png", "train/hen/test.PNG", "val/dog/a.png", "train/dog/.hidden.png"]):
        (file := folder / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(png(seed))
    settings = {"dataset": folder / "set", "dataset__format": {"prompt": "cat", "completion": "{label}"}}
    found = read(**settings, dataset_val=folder / "set")
    assert summary(found) == ["(0)cat[dog]", "(1)cat[hen]"] and len(found[1].validation) == 1
    assert summary(read(**settings, dataset__split="validation")) == ["(2)cat[dog]"]
    assert summary(read(**settings | {"dataset": folder / "set" / "train"})) == summary(found)
    with pytest.raises(UserError, match=r"format\.prompt names no column"):
        read({"label": "dog"}, dataset__format=settings["dataset__format"])


def table_of(*contents):
    rows = [{"messages": image_chat("cat", "dog"), "images": [{"bytes": each, "path": "a.png"}]} for each in contents]
    return datasets.Dataset.from_list(rows).cast_column("images", [datasets.Image()])


def test_tables_of_datasets_with_a_broken_image(read, folder, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    table = table_of(png(4), png(5)[:300], png(6))
    table.to_parquet(folder / "a.parquet")
    table.save_to_disk(folder / "saved")
    loaded = {"dataset": "parquet", "dataset__load_options": {"data_files": str(folder / "a.parquet")}}
    loaded["dataset__revision"] = "main"  # so that the Hub is not asked for one
    loaded["dataset__load_options"]["cache_dir"] = str(folder / "cache")
    sources = [{"dataset": name} for name in (folder / "a.parquet", folder / "saved", with_rows_in_files(table, "d"))]
    for source in (*sources, loaded, loaded | {"dataset__streaming": True, "max_steps": 1}):
        assert summary(read(**source, on_bad_row="skip")) == ["(4)cat[dog]", "(6)cat[dog]"]
    assert table[0]["images"][0].size == (37, 26)  # the user's own table still decodes


def test_classes_are_trained_by_name(read, folder):
    def table_with(*names):
        classes = datasets.ClassLabel(names=list(names))
        features = datasets.Features({"image": datasets.Image(), "label": classes, "also": [classes]})
        columns = {"image": list(map(picture, range(3))), "label": [1, 0, -1], "also": [[0, 1], [0], [1]]}
        return datasets.Dataset.from_dict(columns, features)

    settings = {"dataset__format": {"prompt": "{also}", "completion": "{label}"}, "on_bad_row": "skip"}
    for dog, hen in (("dog", "hen"), ("red", "blue")):  # the numbers are the same, but the cached tokens are not
        (table := table_with(dog, hen)).to_parquet(folder / "a.parquet")
        table.save_to_disk(folder / "saved")
        for source in (folder / "a.parquet", folder / "saved", with_rows_in_files(table, "dataset")):
            assert summary(read(dataset=source, **settings)) == [
                f'(0)["{dog}","{hen}"{hen}]',  # `summary` joins adjacent brackets
                f'(1)["{dog}"{dog}]',
            ]


def test_a_hub_dataset_reads_its_own_downloads_and_no_other_file(read, folder, monkeypatch):
    def from_the_hub(file):
        table = datasets.Dataset.from_list([PLAIN | {"image": str(file)}]).cast_column("image", datasets.Image())
        monkeypatch.setattr(datasets, "load_dataset", lambda *arguments, **options: table)
        return summary(read(dataset="org/pictures", dataset__revision="main"))

    (folder / "private.png").write_bytes(png(1))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "pictures"))
    assert from_the_hub(folder / FIRST) == ["(0)cat[dog]"]
    for file in (folder / "private.png", folder / "pictures" / ".." / "private.png"):
        with pytest.raises(UserError, match="may name no file on this machine"):
            from_the_hub(file)


def test_pillow_images_from_python(read, folder, monkeypatch):
    monkeypatch.chdir(folder)
    rows = [PLAIN | {"image": picture(1)}, asking({"type": "image", "image": picture(2)}, CAT)]
    rows += [PLAIN | {"images": [png(3)]}, PLAIN | {"image": Path("pictures/4.png")}]
    assert summary(read(dataset=with_rows_in_files(rows, "dataset"))) == [f"({seed})cat[dog]" for seed in range(1, 5)]


def test_a_web_address_is_fetched_only_when_asked(read, folder):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder / "pictures")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        row, gone = (PLAIN | {"image": f"http://127.0.0.1:{server.server_port}/{n}.png?key=hush"} for n in (7, 99))
        try:
            with pytest.raises(UserError, match=r"7\.png, .* vision\.fetch_urls=true"):
                read(row, on_bad_row="skip")
            assert not asked
            assert summary(read(row, row, vision__fetch_urls=True)) == ["(7)cat[dog]"] * 2 and len(asked) == 1
            with pytest.raises(UserError, match=r"Cannot download .*99\.png: HTTP Error 404") as error:
                read(gone, vision__fetch_urls=True)
        finally:
            server.shutdown()
    assert "hush" not in str(error.value)


def test_the_token_cache_notices_a_changed_or_mended_file(read, folder, monkeypatch):
    def again():
        return summary(read(PLAIN | {"image": FIRST}, PLAIN | {"image": "late.png"}, on_bad_row="skip"))

    assert again() == ["(0)cat[dog]"]
    with monkeypatch.context() as patch:
        patch.delattr(ImageSource, "from_path")
        assert again() == ["(0)cat[dog]"]
    (folder / "late.png").write_bytes(png(5))
    assert again() == ["(0)cat[dog]", "(5)cat[dog]"]
    before = (folder / FIRST).stat()
    (folder / FIRST).write_bytes(png(9))
    os.utime(folder / FIRST, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert again() == ["(9)cat[dog]", "(5)cat[dog]"]


def test_a_resume_notices_a_changed_file(vision_of, folder):
    rows = tiny.write_rows(folder / "rows.jsonl", [PLAIN | {"image": FIRST}, PLAIN | {"image": SECOND}])
    run = partial(train, folder / "run", model=vision_of(), dataset=rows, save_every_n_steps=1)
    run(max_steps=2)
    (folder / FIRST).write_bytes(png(9))
    with pytest.raises(UserError, match="the data that dataset names changed"):
        run(max_steps=3, resume_from_checkpoint=True)
    (folder / FIRST).write_bytes(png(0))
    assert run(max_steps=3, resume_from_checkpoint=True)[-1]["step"] == 3


def test_duplicates_and_leaks_go_by_an_images_content(read, folder, caplog):
    (folder / "copy.png").write_bytes(png(0))
    rows = [PLAIN | {"image": name} for name in (FIRST, SECOND, "copy.png")]
    job, data, _ = read(*rows)
    assert "1 of 3 samples are duplicates" in next(quality_warnings(data.train, job.chat_format.tokenizer))
    held_out = tiny.write_rows(folder / "held.jsonl", [PLAIN | {"image": URL}, sharegpt("cow") | {"image": SECOND}])
    assert summary(read(*rows, dataset_val=held_out)) == ["(1)cat[dog]"]
    assert "1 of 2 validation samples have an image that is trained on too" in caplog.text
    batches = read(*rows, dataset_val=held_out, dataset__streaming=True, max_steps=1)[2]
    assert images_in(batches.samples(batches.batch(1).samples)) == ["1"]


def questions(each=4):
    return [sharegpt(f"q{number}") | {"image": f"pictures/{seed}.png"} for number in range(each) for seed in range(12)]


def images_in(samples):
    return [Path(placed.image.source.name).stem for sample in samples for placed in sample.sequences[0].images]


@pytest.mark.parametrize("seed", range(3))
def test_a_validation_fraction_keeps_an_images_rows_on_one_side(read, seed):
    links = [PLAIN | {"images": [f"pictures/{number}.png", f"pictures/{number + 1}.png"]} for number in (0, 1, 5, 8)]
    data = read(*questions(), *links, dataset_val=0.3, seed=seed)[1]
    trained, held_out = (set(images_in(side.samples(np.arange(len(side))))) for side in (data.train, data.validation))
    assert not trained & held_out and len(data.train) + len(data.validation) == 52 and 12 <= len(data.validation) <= 22


def test_one_image_in_every_row_is_split_by_rows(read, caplog):
    data = read(*questions()[::12], dataset_val=0.25)[1]
    assert (len(data.train), len(data.validation)) == (3, 1) and "Shared images link all rows" in caplog.text


@pytest.mark.parametrize("streaming", [False, True])
def test_shuffling_keeps_four_rows_of_an_image_together(read, streaming):
    def steps(**settings):
        batches = read(*questions(8), global_batch_size=4, max_steps=24, dataset__streaming=streaming, **settings)[2]
        return [images_in(batches.samples(batch.samples)) for batch in batches]

    first = steps()
    assert all(len(set(step)) == 1 for step in first)
    assert Counter(step[0] for step in first) == {str(seed): 2 for seed in range(12)}
    assert first[::2] != first[1::2] and first == steps() != steps(seed=1)
    assert steps(shuffle=False)[0] == list("0123")


def test_a_stream_whose_images_start_late_is_refused(read, monkeypatch):
    monkeypatch.setattr("torchtune_neuron.data.token_cache._START_ROWS", 2)
    batches = read(PLAIN, PLAIN, SHAPES[0], dataset__streaming=True, max_steps=1)[2]
    with pytest.raises(UserError, match="its first rows had none"):
        batches.batch(1)


def test_tune_data_shows_each_images_size_and_tokens(vision_of, folder, capsys):
    rows = tiny.write_rows(folder / "rows.jsonl", questions(2))
    main(["data", f"model={vision_of()}", f"dataset={rows}"])
    shown = capsys.readouterr().out
    assert "0.png, 37 x 26, seen as 5 tiles of 16 x 16, 20 tokens" in shown and "(4 x <image>)" in shown
    assert "24 samples have 12 different images" in shown
    main(["data", f"model={vision_of()}", f"dataset={rows}", "--json"])
    assert '0.png", "width": 37, "height": 26, "tokens": 20}' in capsys.readouterr().out
