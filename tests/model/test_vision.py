"""Images through the engine and the trainer, against transformers given the pixels with each whole sequence."""

import functools
from dataclasses import replace

import pytest
import torch

from tailrace.config import load_settings
from tailrace.engine.builtin.engine import Engine
from tailrace.engine.interface import Request, complete
from tailrace.group import Group, Prompt, Response
from tailrace.model import vision as model_vision
from tailrace.model.loading import read_config
from tailrace.model.processor import Processor
from tailrace.model.tiers import choose_tier, load_model
from tailrace.model.vision import Encoder
from tailrace.trainer.parts import Part
from tailrace.trainer.policy import Policy
from tests import tiny, vision
from tests.engine.engines import drain

NO_IMAGE_TOKENS = range(vision.FIRST, 64)  # transformers refuses a sequence with one too many, so these end a response


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: vision.save(tmp_path_factory.mktemp(family), family))


def seeing(folder, frozen=True):
    model = load_model(folder, torch.float32, tiny.CPU, towers=True)
    model.encoder = Encoder(model.network, Processor(folder, {}), frozen)
    return model


def prompt_with(folder, *parts):
    """A part is text, or the seed of an image. Return the prompt, and what transformers' processor makes of it."""
    images = [vision.picture(part) for part in parts if isinstance(part, int)]
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": vision.picture(part)}
        for part in parts
    ]
    inputs = vision.reference_inputs(folder, [{"role": "user", "content": content}])
    tokens = inputs["input_ids"][0].tolist()
    spans = Processor(folder, {}).spans(tokens, [(24, 16)] * len(images))
    return Prompt(0, tokens, images=images, image_spans=spans), inputs


def reference_logprobs(reference, inputs, response):
    given = dict(inputs, input_ids=torch.cat([inputs["input_ids"], torch.tensor([response[:-1]], dtype=torch.long)], 1))
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        given[name] = torch.nn.functional.pad(inputs[name], (0, len(response) - 1))
    logits = reference(**given).logits[0, -len(response) :]
    return logits.log_softmax(1)[range(len(response)), response]


def prompts_of(folder):
    """The first two have the same tokens and another image. The last has none, and begins as they do."""
    shapes = [("say", 1, "red"), ("say", 2, "red"), ("say", 1, "a b", 3, "blue c"), ("say red",)]
    return [prompt_with(folder, *parts) for parts in shapes]


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_the_engine_matches_transformers_and_tells_images_apart(kernels, folder_of, family):
    folder = folder_of(family)
    model, reference = seeing(folder), vision.reference(folder)
    cases = [each for each in prompts_of(folder) for _ in range(3)]  # of which two draw the same tokens
    requests = [
        Request(p.tokens, 6, seed=str(n % 2), stop_tokens=NO_IMAGE_TOKENS, images=model.encoder(p.placed_images()))
        for n, (p, _) in enumerate(cases)
    ]
    completions = complete(Engine(model, kv_tokens=400, prefill_tokens=3), requests)
    for (_, inputs), completion in zip(cases, completions, strict=True):
        expected = reference_logprobs(reference, inputs, completion.tokens)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=0)
    first, second = (reference_logprobs(reference, inputs, [5]) for _, inputs in cases[2:4])
    assert cases[2][0].tokens == cases[3][0].tokens and (first - second).abs() > 1e-3


def test_responses_that_stay_one_row_do_not_see_the_image_of_a_request_that_was_aborted(folder_of):
    """They end just before its second image, and so sample at the positions that this had."""
    model, (prompt, _) = seeing(folder_of("idefics3")), prompt_with(folder_of("idefics3"), 1, "a b", 3, "blue c")
    first, second = model.encoder(prompt.placed_images())
    request = Request(prompt.tokens[: second.start], 8, images=(first,))
    engine = Engine(model, kv_tokens=400)
    (alone,) = complete(engine, [request])
    longer = engine.add(Request(prompt.tokens, 8, images=(first, second)))
    for _ in range(2):
        engine.add(request)
    engine.abort(longer)
    found = drain(engine).values()
    assert [each.logprobs for each in found] == [pytest.approx(alone.logprobs, abs=1e-5)] * 2


@pytest.mark.parametrize("family", vision.FAMILIES)
@pytest.mark.parametrize("train_vision", [False, True])
def test_the_trainer_matches_transformers_and_needs_no_frozen_tower(kernels, folder_of, family, train_vision):
    folder = folder_of(family)
    sampler, reference, groups, expected = seeing(folder), vision.reference(folder), [], []
    for prompt, inputs in prompts_of(folder):
        groups.append(group := Group(prompt, [Response(), Response()]))
        root = group.add_segment(torch.tensor(prompt.tokens))
        for index, response in enumerate([[5, 6, 7], [9, 8]]):
            group.add_segment(torch.tensor(response), root, index)
            expected.append(reference_logprobs(reference, inputs, response))
        group.add_images(prompt.placed_images() if train_vision else sampler.encoder(prompt.placed_images()))
    torch.cat(expected).sum().backward()

    model = seeing(folder, frozen=False) if train_vision else tiny.ours(folder)
    policy = Policy(model, torch.float32, load_settings())
    hidden, targets = policy.forward([Part.whole(group) for group in groups])
    found = policy.head.backward(hidden, targets, lambda _, output: output.logprobs.sum()).logprobs
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)
    gradients = {name: master.grad for name, master in policy.optimizer.masters.items()}
    assert any("visual" in name or "vision" in name for name in gradients) == train_vision
    wanted = {name: reference.get_parameter(name).grad for name in gradients}
    wanted = {name: torch.zeros_like(gradients[name]) if each is None else each for name, each in wanted.items()}
    torch.testing.assert_close(gradients, wanted, atol=1e-4 * max(each.abs().max() for each in wanted.values()), rtol=0)


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_the_start_up_check_covers_images(monkeypatch, folder_of, family):
    processor, config = Processor(folder_of(family), {}), read_config(folder_of(family))
    image, encode = processor.two_images(), model_vision.encode
    assert choose_tier(config, image=image).tier == "fast"

    def as_plain_text(*arguments):
        media = encode(*arguments)
        return replace(media, reach=media.places, shifts=0 * media.shifts)

    if family != "idefics3":  # whose images are no more than embeddings
        monkeypatch.setattr(model_vision, "encode", as_plain_text)
        with pytest.raises(model_vision.Unsupported, match="its logits differ"):
            choose_tier(config, image=image)


def test_a_sampled_image_token_is_text_to_the_engine_and_to_the_trainer(folder_of):
    model, (prompt, _) = seeing(folder_of("qwen3_vl")), prompt_with(folder_of("qwen3_vl"), 1, "say")
    group = Group(prompt, [Response()])
    request = Request([*prompt.tokens, vision.FIRST], 3, images=model.encoder(prompt.placed_images()))
    (completion,) = complete(Engine(model, kv_tokens=99), [request])
    group.add_segment(torch.tensor(completion.tokens), group.add_segment(torch.tensor(request.tokens)), 0)
    group.add_images(request.images)
    policy = Policy(tiny.ours(folder_of("qwen3_vl")), torch.float32, load_settings())
    found = policy.measure([Part.whole(group)], ["old_logprobs"])["old_logprobs"]
    torch.testing.assert_close(found, torch.tensor(completion.logprobs), atol=1e-5, rtol=0)


def test_a_frozen_tower_encodes_an_image_once_while_there_is_room(monkeypatch, folder_of):
    model, calls = seeing(folder := folder_of("idefics3")), []
    model.network.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
    prompts = [prompt_with(folder, *parts)[0] for parts in [(1, "red"), ("say", 1, "c"), (2, 1, "a"), (1, "red")]]
    for prompt in prompts:
        model.encoder(prompt.placed_images())
    assert len(calls) == 2
    monkeypatch.setattr(model_vision, "CACHE_BYTES", 1)
    for prompt in prompts:
        model.encoder(prompt.placed_images())
    assert len(calls) == 4
