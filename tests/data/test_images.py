"""From a row with images to the model's inputs. The reference is transformers' own processor."""

import base64
import functools
import io
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from transformers import AutoProcessor

from tailrace.data import PromptSet
from tailrace.data.vision import Vision
from tailrace.errors import InputError
from tailrace.model.files import load_tokenizer
from tailrace.model.processor import Processor
from tests import tiny, vision

A, B = vision.picture(1), vision.picture(2, (20, 50), "JPEG")
URI = "data:image/png;base64," + base64.b64encode(A).decode()
SLOT = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def shown(image):
    return {"type": "image", "image": image}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda family: vision.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def load(folders, save):
    save("a.png", A), save("more/b b.jpg", B)

    def load(*paths, folder=None, options=None, max_tokens=200, **settings):
        folder = folder or folders("qwen3_vl")
        tokenizer = load_tokenizer(folder)
        model = Vision(folder, tokenizer, options or {})
        return PromptSet(paths, tokenizer, max_tokens=max_tokens, require_answer=False, vision=model, **settings)

    return load


FIRST = user(shown(A), text("say a"))
BETWEEN = user(text("say "), shown(A), text(" a "), shown(B))
FORMS = {
    "verl": ("parquet", {"prompt": "say <image> a <image>", "images": [{"bytes": A}, {"bytes": B}]}, BETWEEN),
    "verl's paths": (
        "jsonl",
        {"prompt": "say <image> a <image>", "images": [{"image": "a.png"}, {"image": "file://more/b%20b.jpg"}]},
        BETWEEN,
    ),
    "TRL": ("parquet", {"prompt": user(text("say "), SLOT, text(" a "), SLOT), "images": [A, B]}, BETWEEN),
    "the hub": ("arrow", {"prompt": "say a", "image": {"bytes": A, "path": "long gone.png"}}, FIRST),
    "the hub's path": ("parquet", {"prompt": "say a", "image": {"bytes": None, "path": "a.png"}}, FIRST),
    "a spreadsheet": ("csv", {"Prompt": "say a", "Image": " a.png"}, FIRST),
    "a list in a cell": ("csv", {"prompt": "say <image> a <image>", "images": ["a.png", "more\\b b.jpg"]}, BETWEEN),
    "a URI": ("csv", {"prompt": "say a", "images": URI}, FIRST),
    "Base64": ("jsonl", {"prompt": "say a", "images": [{"bytes": URI.partition(",")[2]}]}, FIRST),
    "bytes in parts": ("parquet", {"prompt": BETWEEN}, BETWEEN),
    "OpenAI": ("json", {"prompt": user({"type": "image_url", "image_url": {"url": URI}}, text("say a"))}, FIRST),
    "parts and a column": (
        "jsonl",
        {"prompt": user(text("say "), SLOT | {"path": "a.png"}, text(" a "), SLOT), "image": "more/b b.jpg"},
        BETWEEN,
    ),
    "after a system message": (
        "jsonl",
        {"prompt": [{"role": "system", "content": "b"}, {"role": "user", "content": "say a"}], "image": "a.png"},
        [{"role": "system", "content": [text("b")]}, *FIRST],
    ),
    "no text": ("jsonl", {"prompt": "<image>", "image": "a.png"}, user(shown(A))),
}


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_prompt(form, save, load, folders):
    suffix, row, messages = FORMS[form]
    prompt = load(save(f"rows.{suffix}", [row | {"level": 1}])).get(0)
    assert prompt.images == [part["image"] for part in messages[-1]["content"] if "image" in part]
    assert prompt.tokens == vision.reference_inputs(folders("qwen3_vl"), messages)["input_ids"][0].tolist()
    assert prompt.extra_info == {"level": 1}
    assert prompt.text == "".join(part.get("text", "") for part in messages[-1]["content"])
    json.dumps(prompt.messages)  # They hold no bytes.


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {}),
        ("idefics3", {"do_image_splitting": True}),
        ("qwen3_vl", {}),
        ("qwen3_5", {"size": {"shortest_edge": 64, "longest_edge": 4096}}),
        ("gemma3", {}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}),
    ],
)
def test_tokens_and_tensors_are_those_of_the_models_processor(family, options, save, load, folders):
    sizes = torch.randint(4, 80, (12, 2, 2), generator=torch.Generator().manual_seed(0)).tolist()
    sizes += [[(1, 1), (3, 3)], [(40, 3), (1, 9)]]  # A side of 1 or 3 could be taken for the channels.
    chats = [
        user(text("say"), shown(vision.picture(0, one)), text("a"), shown(vision.picture(1, two))) for one, two in sizes
    ]
    path = save("rows.parquet", [{"prompt": chat} for chat in chats])
    prompts, processor = load(path, folder=folders(family), options=options), Processor(folders(family), options)
    for row, chat in enumerate(chats):
        prompt = prompts.get(row)
        expected = vision.reference_inputs(folders(family), chat, **options)
        assert_same(processor.model_inputs(prompt.tokens, prompt.images), expected)


def test_an_image_is_text_unless_the_row_has_one(save, load, folders):
    spelled = "<image> <|image_pad|> <|vision_start|> <|video_pad|>"
    tools = [{"type": "function", "function": {"name": "a", "description": spelled}}]
    rows = [{"prompt": spelled, "tools": tools}, {"prompt": user(shown("a.png"), text(spelled))}]
    for family, tokens in (("qwen3_vl", 6), ("idefics3", 4)):
        prompts = load(save("rows.jsonl", rows), folder=folders(family))
        assert max(prompts.get(0).tokens) < vision.FIRST
        assert prompts.get(1).tokens.count(vision.FIRST) == tokens


def test_the_rows_in_the_manual_are_read(save, load):
    save("pictures/1.png", A), save("b.jpg", B)
    page = (Path(__file__).parents[2] / "docs/data.md").read_text()
    prompts = load(save("rows.jsonl", page.partition("```jsonl\n")[2].partition("```")[0]))
    assert [prompts.get(row).images for row in range(len(prompts))] == [[A], [A, B], [A], [A]]


def test_marks_with_no_column_of_images_are_warned_of_once(save, load, caplog):
    load(save("rows.jsonl", [{"prompt": "<image> a", "picture": "a.png"}] * 2))
    assert caplog.text.count("rows.jsonl: line 1: there is no column 'images'") == 1


def test_a_column_named_image_may_mean_something_else(save, load):
    prompt = load(save("rows.jsonl", [{"prompt": "say a", "image": "docker.io/python:3.11"}])).get(0)
    assert (prompt.images, prompt.extra_info) == ([], {"image": "docker.io/python:3.11"})


def header_only(width, height):
    """A PNG that says it has this size. Decoding it would fail, and for another reason."""
    header = b"IHDR" + struct.pack(">II", width, height) + A[24:29]
    return A[:12] + header + struct.pack(">I", zlib.crc32(header)) + A[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("change", "content", "message"),
    [
        ({"images": ["gone.png"]}, None, "the image 'gone.png' cannot be read from .*: No such file"),
        ({"images": None, "image": "gone.png"}, None, "the image 'gone.png' cannot be read"),
        ({"images": ["more"]}, None, "the image 'more' is not a file"),
        ({}, b"", "the image 'bad' is damaged, or is none of PNG"),
        ({}, b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "the image 'bad' is damaged, or is none of PNG"),
        ({}, A[:-200], "the image 'bad' is damaged .*truncated"),
        ({}, B[:-200], "the image 'bad' is damaged .*truncated"),
        ({}, header_only(9000, 8000), "the image 'bad' has 9,000 x 8,000 pixels, and the limit is 64,000,000"),
        ({}, header_only(90000, 80000), "the image 'bad' has more pixels than the limit"),
        ({}, 2**33, "the image 'bad' has 8,589,934,592 bytes, and the limit is 32,000,000"),
        ({}, vision.picture(0, (900, 2)), r"the model's processor refuses an image of size \(900, 2\)"),
        ({"images": ["a.png", URI[:-300]]}, None, "its image 2 is damaged"),
        ({"images": [URI + "?"]}, None, "an image in Base64 cannot be read"),
        ({"images": ["a.png", None]}, None, "an image in the list 'images' is empty"),
        ({"images": [3]}, None, "an image must be a path"),
        ({"images": {"file": "a.png"}}, None, "an image must be a path"),
        ({"images": "['a.png']"}, None, "'images' is not valid JSON"),
        ({"images": [{"image": "a.png", "max_pixels": 9}]}, None, "an image has a max_pixels of its own"),
        ({"images": ["a.png"], "image": "a.png"}, None, "it has both"),
        ({"prompt": "<image><image>"}, A, "its text has 2 <image> mark.*1 image"),
        ({"prompt": "<image>", "images": []}, None, "its text has 1 <image> mark.*0 image"),
        ({"prompt": user(SLOT, SLOT)}, A, "its messages have 2 empty image part.*1 image"),
        ({"prompt": user(SLOT | {"index": 1})}, A, "the 'index' of its image parts"),
        ({"prompt": user({"type": "video", "video": "a.mp4"})}, A, "a message has a part of type 'video'"),
        ({"videos": ["a.mp4"]}, A, "it has videos"),
        ({"audio": {"path": "a.wav"}}, A, "it has audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_at_the_start_by_file_and_row(change, content, message, save, load):
    if isinstance(content, int):
        os.truncate(save("bad", A), content)  # sparse
    elif content is not None:
        save("bad", content)
    rows = [{"prompt": "say a", "images": ["a.png"]}, {"prompt": "say a", "images": ["bad"]} | change]
    with pytest.raises(InputError, match=f"rows.jsonl: line 2: {message}"):
        load(save("rows.jsonl", rows))


def test_a_url_is_refused_and_nothing_connects(save, load):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a"
        parts = [shown(url), SLOT | {"url": url}, {"type": "image_url", "image_url": {"url": f" {url.upper()}"}}]
        rows = [{"image": url}, {"images": [{"bytes": None, "path": url}]}, *({"prompt": user(p)} for p in parts)]
        for row in rows:
            with pytest.raises(InputError, match=r"line 1: the image .* is a URL, and those are never fetched"):
                load(save("rows.jsonl", [{"prompt": "say a"} | row]))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_model_that_cannot_take_the_images_is_refused(save, load, folders, tmp_path):
    path = save("rows.jsonl", [{"prompt": "say a", "image": "a.png"}])
    with pytest.raises(InputError, match=r"line 1: it has images, but model.path is a llama model, which takes only"):
        load(path, folder=tiny.save(tmp_path / "llama"))
    bare = shutil.copytree(folders("gemma3"), tmp_path / "bare", ignore=shutil.ignore_patterns("*processor*"))
    with pytest.raises(InputError, match="bare has no processor for images"):
        load(path, folder=bare)
    with pytest.raises(InputError, match=r"line 1: it has 1 image.*the chat template writes <\|image_pad\|> 0 time"):
        load(path, template_options={"chat_template": "{{ messages[0].content }}"})


def test_processor_options_take_effect_or_are_refused(save, load):
    save("large.png", vision.picture(0, (64, 64)))
    path = save("rows.jsonl", [{"prompt": "say a", "image": "large.png"}])
    assert [load(path, options=own).get(0).tokens.count(vision.FIRST) for own in ({}, {"max_pixels": 256})] == [16, 4]
    with pytest.raises(InputError, match=r"no 'max_pixel'. Did you mean 'max_pixels'"):
        load(path, options={"max_pixel": 256})
    with pytest.raises(InputError, match=r"data.processor_options: with these"):
        load(path, options={"max_pixels": "many"})
    with pytest.raises(InputError, match=r"the shortest has 21 tokens. Its images count"):
        load(path, max_tokens=20)


def test_an_image_file_that_changes_is_noticed_and_one_that_moves_is_not(save, load, tmp_path, monkeypatch):
    rows = [{"prompt": "say a", "image": "a.png"}]
    save("rows.jsonl", rows), save("moved/a.png", A)
    monkeypatch.chdir(tmp_path)
    before = load("rows.jsonl")
    monkeypatch.chdir(tmp_path / "more")
    assert before.get(0).images == [A]
    assert load(save("moved/rows.jsonl", rows)).fingerprint == before.fingerprint
    save("a.png", vision.picture(9))
    assert load("../rows.jsonl").fingerprint != before.fingerprint
    with pytest.raises(InputError, match=r"line 1: the image 'a.png' has changed since the run began"):
        before.get(0)


def test_a_turned_photograph_has_the_tokens_of_its_upright_size(save, load, folders):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(io.BytesIO(vision.picture(0, (32, 16)))).save(file := io.BytesIO(), "JPEG", exif=exif)
    options = {"do_image_splitting": True}
    path = save("rows.parquet", [{"prompt": "a", "image": image} for image in (file.getvalue(), B, A)])
    prompts = load(path, folder=folders("idefics3"), options=options)
    tall = vision.reference_inputs(folders("idefics3"), user(shown(vision.picture(0, (16, 32))), text("a")), **options)
    assert prompts.get(0).tokens == tall["input_ids"][0].tolist()


def test_whether_there_are_images_is_known_at_the_start(save, load, monkeypatch):
    plain = {"prompt": "say a"}
    assert not load(save("rows.jsonl", [plain | {"images": []}])).has_images
    assert load(save("rows.jsonl", [plain, plain | {"image": "a.png"}])).has_images
    monkeypatch.setattr("tailrace.data.prompts.CHECK_ALL_ROWS", 1)
    monkeypatch.setattr("tailrace.data.prompts.CHECK_FIRST_ROWS", 1)
    assert load(save("rows.jsonl", [plain] * 99 + [plain | {"images": "a.png"}])).has_images
    with pytest.raises(InputError, match="line 100: it has an image, but no row that was checked"):
        load(save("rows.jsonl", [plain] * 99 + [{"prompt": user(shown("a.png"))}])).get(99)


@pytest.mark.parametrize("splitting", [False, True])
def test_smolvlm_gets_the_ids_and_pixels_of_its_published_processor(splitting, save, load):
    vision.need_idefics3()
    config = try_to_load_from_cache("HuggingFaceTB/SmolVLM-256M-Instruct", "preprocessor_config.json")
    if not isinstance(config, str):
        pytest.skip("SmolVLM-256M-Instruct is not in the hub's cache")
    folder, options = Path(config).parent, {"do_image_splitting": splitting}
    prompt = load(
        save("rows.jsonl", [{"prompt": "<image>Is it like <image>?", "images": ["a.png", "more/b b.jpg"]}]),
        folder=folder,
        options=options,
        max_tokens=4096,
    ).get(0)
    first, second = (shown(Image.open(io.BytesIO(file))) for file in (A, B))
    expected = AutoProcessor.from_pretrained(folder, **options).apply_chat_template(
        user(first, text("Is it like "), second, text("?")),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    del expected["attention_mask"]
    assert_same(Processor(folder, options).model_inputs(prompt.tokens, prompt.images), dict(expected))


WITHOUT_PILLOW = """
import sys
sys.modules["PIL"] = None
from pathlib import Path
from tailrace.data import PromptSet
from tailrace.data.vision import Vision
from tailrace.model.files import load_tokenizer
folder = Path(sys.argv[1])
tokenizer = load_tokenizer(folder)
for path in sys.argv[2:]:
    print(PromptSet([path], tokenizer, max_tokens=99, vision=Vision(folder, tokenizer, {})).get(0).tokens)
"""


def test_text_needs_no_extra_even_with_a_template_that_only_the_processor_has(save, folders, tmp_path):
    folder = shutil.copytree(folders("idefics3"), tmp_path / "old", ignore=shutil.ignore_patterns("*.jinja"))
    template = "<s> {% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %} no {% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    row = {"prompt": "say a", "answer": 1}
    files = [save("text.jsonl", [row]), save("seen.jsonl", [row | {"image": URI}])]
    result = subprocess.run([sys.executable, "-c", WITHOUT_PILLOW, folder, *files], capture_output=True, text=True)
    assert result.stdout.strip() == str([tiny.WORDS.index(word) for word in ("<s>", "say", "a", "no")]), result.stderr
    assert result.stderr.strip().endswith("pip install 'tailrace[vision]'")
