"""Generating from prompts with images, against transformers."""

import json
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
import transformers

from tests.generation.test_open_sampler import PLENTY, last_digits, passes_of
from tests.support import simulated_gpu, tiny
from tests.support.running import train
from tests.support.simulated_gpu import on_gpu
from tests.support.vision_models import (
    VISION_FAMILIES,
    hf_inputs,
    hf_processor,
    image_chat,
    picture,
    write_vision_model,
)
from torchtune_neuron import UserError, evaluate, load
from torchtune_neuron.backends import backend_for
from torchtune_neuron.cli import main
from torchtune_neuron.data.shapes.prompts import read_prompt
from torchtune_neuron.generation.answering import complete, encode_prompt
from torchtune_neuron.generation.kernel_trial import forward_trial
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.generation.request import Request, SamplingModel
from torchtune_neuron.generation.sampler import Sampler
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.images import Image
from torchtune_neuron.modules.attention.cached import plain_step_attention

long = pytest.mark.long
FIRST, SECOND, TALL = picture(0), picture(1), picture(2, 20, 50)  # the first two have the same token ids
CHATS = [
    (image_chat("red"), [FIRST]),
    (image_chat("red"), [SECOND]),
    (image_chat("green cat"), [FIRST]),
    (image_chat("blue", images=2), [TALL, FIRST]),
    (image_chat("red", images=0), []),
]
USABLE = 331  # the tokens before the special ones


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family="idefics3": write_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, image in {"first.png": FIRST, "second.png": SECOND, "tall.png": TALL}.items():
        image.save(name)


def their_generation(folder, chats, limit, **options):
    """Returns each chat's greedy tokens and their log-probabilities."""
    model, processor = transformers.AutoModelForImageTextToText.from_pretrained(folder), hf_processor(folder)
    options |= {"do_sample": False, "max_new_tokens": limit, "output_logits": True, "return_dict_in_generate": True}
    found = []
    for messages, images in chats:
        output = model.generate(**hf_inputs(processor, messages, images, add_generation_prompt=True), **options)
        tokens = output.sequences[0, -len(output.logits) :]
        found.append((tokens.tolist(), torch.cat(output.logits).log_softmax(1)[range(len(tokens)), tokens].tolist()))
    return found


def their_tokens(folder, chats, limit):
    return their_generation(folder, chats, limit, eos_token_id=None, suppress_tokens=list(range(USABLE, 384)))


def their_texts(folder, chats, limit):
    saved = SavedModel(str(folder))
    tokenizer, stops = saved.chat_format.tokenizer, saved.stop_tokens
    unknown = list(range(tokenizer.vocab_size, 384))
    found = their_generation(folder, chats, limit, eos_token_id=list(stops), suppress_tokens=unknown)
    return [tokenizer.decode([token for token in tokens if token not in stops]) for tokens, _ in found]


def prompt_of(loaded, messages, images):
    return encode_prompt(loaded, read_prompt(messages, images))


def requests_of(loaded, chats, limit, **options):
    prompts = [prompt_of(loaded, *chat) for chat in chats]
    return [Request(ids, limit, images=images, **options) for ids, images in prompts]


def open_model(folder, device="cpu", compiles=False):
    loaded = SavedModel(str(folder)).load(device, "fp32", images=True)
    return loaded, SamplingModel(loaded.model, loaded.backend, frozenset(), USABLE, last_digits, compiles)


def assert_same(found, expected):
    assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected]
    for (_, ours), (_, theirs) in zip(found, expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


def outcome(sampler, requests):
    return [(completion.tokens, completion.log_probs) for (completion,) in sampler.complete(requests)]


def finish(sampler, request):
    sampler.add(request)
    tokens = [token for step in iter(sampler.step, []) for token in step]
    return [token.id for token in tokens], [token.log_prob for token in tokens]


@contextmanager
def tower_runs(model):
    runs = []
    with model.vision.tower.register_forward_hook(lambda *_: runs.append(1)):
        yield runs


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_greedy_tokens_equal_those_of_transformers(folder_of, family):
    loaded, model = open_model(folder_of(family))
    requests, expected = requests_of(loaded, CHATS, 5), their_tokens(folder_of(family), CHATS, 5)
    assert expected[0][1] != pytest.approx(expected[1][1], abs=1e-3)  # so that a mix-up of the two images shows
    with tower_runs(loaded.model) as runs:
        assert_same(outcome(Sampler(model, PLENTY), requests), expected)
        assert_same(outcome(Sampler(model, PLENTY, 4), requests[:2]), expected[:2])  # passes smaller than an image
        assert_same(outcome(Sampler(model, PLENTY), requests[:3:2]), expected[:3:2])  # an image in the common prefix
    assert len(runs) == 3


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_kept_cache_serves_only_the_images_that_it_was_computed_with(folder_of, family):
    loaded, model = open_model(folder_of(family))
    first, other = requests_of(loaded, CHATS[:2], 3, keep_cache=True)
    history = [*first.prompt, *finish(Sampler(model, PLENTY), first)[0]]
    added = tuple(each.shifted(len(history)) for each in other.images)
    for tail, images, is_reused in (
        ([7, 8, 9], first.images, True),
        ([7, 8, 9], other.images, False),
        (other.prompt, first.images + added, False),
    ):
        sampler, later = Sampler(model, PLENTY), Request([*history, *tail], 3, images=images)
        finish(sampler, first)
        with passes_of(model) as sizes:
            found = finish(sampler, later._replace(continues=(0, 0)))
        assert_same([found], outcome(Sampler(model, PLENTY), [later]))
        assert (max(sizes) < len(first.prompt)) == is_reused


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_a_generated_placeholder_has_no_features(folder_of, family):
    """It is an ordinary token, both when it is decoded and when a later prompt or a training sample has it."""
    loaded, model = open_model(folder_of(family))
    (request,) = requests_of(loaded, CHATS[:1], 4)
    placeholder = request.prompt[request.images[0].at[0]]
    only_it = mock.Mock(return_value=torch.zeros(384).index_fill(0, torch.tensor(placeholder), 1e3)[None])
    sampler = Sampler(model._replace(usable_tokens=384), PLENTY)
    with mock.patch("torchtune_neuron.generation.decoding.all_logits", only_it):  # the first token's
        tokens, log_probs = finish(sampler, request)
    assert tokens[0] == placeholder
    later = request._replace(prompt=[*request.prompt, placeholder], limit=3)
    assert_same([finish(sampler, later)], [(tokens[1:], log_probs[1:])])


def test_the_sampler_refuses_half_an_image_and_a_model_without_its_tower(folder_of):
    loaded, model = open_model(folder_of())
    (request,) = requests_of(loaded, CHATS[:1], 2)
    with pytest.raises(UserError, match="ends inside an image"):
        Sampler(model, PLENTY).add(request._replace(prompt=request.prompt[: request.images[0].at[-1]]))
    blind = SavedModel(str(folder_of())).load("cpu", "fp32").model
    with pytest.raises(UserError, match="without its vision tower"):
        Sampler(model._replace(model=blind), PLENTY).add(request)


def test_a_seeded_answer_does_not_depend_on_a_prompt_with_another_image(folder_of):
    loaded, _ = open_model(folder_of())
    ids, images = zip(*(prompt_of(loaded, *chat) for chat in CHATS[:2]), strict=True)
    sampling = Sampling(temperature=1.0, seed=3)
    together = complete(loaded, ids, [6, 6], sampling, images=images)
    assert complete(loaded, ids[1:], [6], sampling, images=images[1:])[0].tokens == together[1].tokens


def test_only_the_most_recent_features_are_kept(folder_of):
    loaded, _ = open_model(folder_of("gemma3"))
    first, second, third = (prompt_of(loaded, image_chat("red"), [x]).images[0].image for x in (FIRST, SECOND, TALL))
    size = loaded.model.vision.features([first], torch.float32).nbytes
    with mock.patch("torchtune_neuron.generation.recent_features.MOST_BYTES", 2 * size):
        for image, expected in ((second, 1), (first, 0), (third, 1), (first, 0), (second, 1)):
            with tower_runs(loaded.model) as runs:
                loaded.model.vision.features([image], torch.float32)
            assert len(runs) == expected


def test_the_kernel_check_notices_attention_that_does_not_see_ahead(folder_of):
    trial = forward_trial(SavedModel(str(folder_of("gemma3"))).with_vision().base, torch.float32, None)
    (backend := backend_for("cpu")).start(with_process_group=False)
    (sound,), attention = trial.run(backend, False).values(), backend.attention
    with mock.patch.object(
        backend, "attention", lambda forest, *rest: attention(replace(forest, span_start=None), *rest)
    ):
        (faulty,) = trial.run(backend, False).values()
    assert (faulty - sound).norm() > 0.01 * sound.norm()


def on_a_gpu(folder, compiles):
    from tests.backends.test_cuda_decoding import watching

    loaded, model = open_model(folder, "cuda", compiles)
    if not compiles:
        loaded.backend.step_attention = lambda model: plain_step_attention
    with watching() as seen:
        found = outcome(Sampler(model, PLENTY), requests_of(loaded, CHATS[2:], 4))
    seen.warning.assert_not_called()
    assert seen.replay.called
    return found


@pytest.mark.skipif(not (torch.cuda.is_available() or simulated_gpu.is_possible()), reason=simulated_gpu.NEEDS)
@pytest.mark.parametrize(
    ("family", "compiles"),
    [("qwen3_vl", False), pytest.param("qwen3_vl", True, marks=long), pytest.param("gemma3", False, marks=long)],
)
def test_replayed_and_compiled_steps_go_on_from_the_images(folder_of, family, compiles):
    assert_same(on_gpu("h100", on_a_gpu, folder_of(family), compiles), their_tokens(folder_of(family), CHATS[2:], 4))


def printed(capsys, *words):
    main(list(map(str, words)))
    return capsys.readouterr().out


def test_the_command_and_python_answer_as_transformers_does(folder_of, files, tmp_path, capsys):
    folder, short = folder_of("qwen3_vl"), "--max-new-tokens=4"
    expected = their_texts(folder, CHATS, 4)
    assert len(set(expected)) > 3
    assert expected[0] != expected[1]
    assert printed(capsys, "generate", folder, "red", "--image", "second.png", short) == expected[1] + "\n"
    two = "--image", "tall.png", "--image", "first.png"
    assert printed(capsys, "generate", folder, *two, "blue", short) == expected[3] + "\n"

    questions = ["red", "red", "green cat", "blue", "red"]
    names = [["first.png"], ["second.png"], ["first.png"], ["tall.png", "first.png"], []]
    rows = [{"prompt": question, "images": own} for question, own in zip(questions, names, strict=True)]
    lines = printed(capsys, "generate", folder, "--file", tiny.write_rows(tmp_path / "rows.jsonl", rows), short)
    assert [json.loads(line)["answer"] for line in lines.split("\n")[:-1]] == expected

    model = load(folder, device="cpu", dtype="fp32")
    given = [FIRST, "second.png", (tmp_path / "first.png").read_bytes(), [TALL, tmp_path / "first.png"], None]
    assert model.generate(questions, images=given, max_new_tokens=4) == expected
    assert model.generate("blue", images=[TALL, FIRST], max_new_tokens=4) == expected[3:4]
    assert model.generate(["red", "green cat"], images=FIRST, max_new_tokens=4) == expected[:3:2]
    parts = [{"type": "image", "image": SECOND}, {"type": "text", "text": "red"}]
    assert model.generate([{"role": "user", "content": parts}], max_new_tokens=4) == expected[1:2]
    with pytest.raises(UserError, match="3 prompts, but images has 2"):
        model.generate(questions[:3], images=[FIRST, SECOND])
    with pytest.raises(UserError, match=r"Prompt 1: .*gone\.png does not exist"):
        model.generate(questions[:2], images=[FIRST, "gone.png"])
    with pytest.raises(UserError, match="raw=True"):
        model.generate("red", images=FIRST, raw=True)


@pytest.mark.parametrize(
    ("sees", "words", "message"),
    [
        (True, ["red", "--image", "gone.png"], "gone.png does not exist"),
        (True, ["red", "--image", "first.png", "--raw"], "--raw"),
        (True, ["--image", "first.png", "--file", "rows.jsonl"], "--file"),
        (True, ["<image> or <image>", "--image", "first.png"], "2 placeholders"),
        (False, ["red", "--image", "first.png"], "image"),
    ],
)
def test_a_bad_image_is_refused_before_weights_load(folder_of, model_of, files, capsys, sees, words, message):
    with mock.patch.object(SavedModel, "load") as loading, pytest.raises(SystemExit, match="2"):
        main(["generate", str(folder_of() if sees else model_of()), *words])
    assert message in capsys.readouterr().err
    loading.assert_not_called()


def test_an_answer_lacks_the_space_that_the_template_writes_before_it(folder_of, files, tmp_path, capsys):
    """SmolVLM's prompt ends in "Assistant:", and its answers follow a space."""
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    (tmp_path / "spaced.jinja").write_text(template + "{% if add_generation_prompt %}assistant:{% endif %}")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "red", "completion": "cat", "image": "first.png"}])
    settings = {"chat_template": tmp_path / "spaced.jinja", "epochs": 30, "optimizer__lr": 0.01}
    train(run := tmp_path / "run", model=folder_of(), dataset=rows, **settings)
    assert printed(capsys, "generate", run, "red", "--image", "first.png") == "cat\n"
    assert json.loads(printed(capsys, "generate", run, "--file", rows))["answer"] == "cat"
    assert load(run).generate("red", images="first.png") == ["cat"]
    assert load(run).generate("user: red<|im_end|>assistant:", raw=True)[0].startswith(" cat")


@pytest.mark.parametrize("lora", [pytest.param({}, marks=long), {"lora": True}])
def test_eval_compares_pairs_with_the_reference_of_a_dpo_run(folder_of, files, tmp_path, caplog, lora):
    """Such a run records a digest of the weights that covers the tower."""
    answers = {"first.png": ("cat", "dog"), "second.png": ("dog", "cat")}
    pairs = [{"prompt": "red", "image": name, "chosen": good, "rejected": bad} for name, (good, bad) in answers.items()]
    rows = tiny.write_rows(tmp_path / "pairs.jsonl", pairs)
    train(tmp_path / "run", "dpo", model=folder_of(), dataset=rows, epochs=10, optimizer__lr=1e-3, **lora)
    assert evaluate(tmp_path / "run", rows)["preference_accuracy"] == 1
    assert "is not available" not in caplog.text


def test_eval_and_validation_answer_by_the_image(folder_of, files, tmp_path, capsys):
    """Both rows have the same token ids, so only their images tell them apart."""
    answers = {"first.png": "cat", "second.png": "dog"}
    rows = [{"image": name, "messages": tiny.chat("red", answer)} for name, answer in answers.items()]
    data, run = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    for name, image in (("first", FIRST), ("second", SECOND)):
        image.save(f"{name}.bmp")  # other bytes, or these rows would be taken out of the training data
    copies = [row | {"image": row["image"].replace("png", "bmp")} for row in rows]
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", copies)
    train(run, model=folder_of(), dataset=data, dataset_val=held_out, epochs=60, optimizer__lr=1e-2)
    lines = [json.loads(line) for line in (run / "val_answers.jsonl").read_text().splitlines()]
    assert [line["generated"] for line in lines[-2:]] == ["cat", "dog"]
    assert lines[-1]["images"] == [str(tmp_path / "second.bmp")]
    capsys.readouterr()
    scores = json.loads(printed(capsys, "eval", run, data, "--json"))
    assert (scores["base"]["exact_match"], scores["finetuned"]["exact_match"]) == (0, 1)

    theirs, processor = transformers.AutoModelForImageTextToText.from_pretrained(folder_of()), hf_processor(folder_of())
    losses = []
    for image, answer in zip((FIRST, SECOND), answers.values(), strict=True):
        inputs = hf_inputs(processor, image_chat("red", answer), [image])
        start = hf_inputs(processor, image_chat("red"), [image], add_generation_prompt=True)["input_ids"].shape[1]
        each = torch.nn.functional.cross_entropy(
            theirs(**inputs).logits[0, :-1], inputs["input_ids"][0, 1:], reduction="none"
        )
        losses += each[start - 1 : -1].tolist()  # without the line break that follows the turn
    assert scores["base"]["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)
    swapped = [row | {"image": image} for row, image in zip(rows, (SECOND, FIRST), strict=True)]
    assert evaluate(run, swapped)["exact_match"] == 0


def test_eval_takes_a_cap_and_runs_the_tower_once_even_if_few_features_are_kept(folder_of, files):
    names = "first.png", "second.png", "tall.png"
    rows = [{"image": name, "messages": tiny.chat(word, "cat")} for name in names for word in ("red", "blue")]
    with (
        mock.patch("torchtune_neuron.generation.recent_features.MOST_BYTES", 2 * 4 * 32 * 4),  # two images of one tile
        mock.patch.object(Image, "pixels", autospec=True, side_effect=Image.pixels) as decoding,
    ):
        assert evaluate(folder_of(), rows, vision={"max_tokens": 4})["replies"] == 6
    assert [call.args[0].tokens for call in decoding.call_args_list] == [4, 4, 4]
