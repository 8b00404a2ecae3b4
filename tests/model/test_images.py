"""Image files as a person sees them, and the inputs of a vision model."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from tailrace.model.images import checked_size, decode, thumbnail
from tailrace.model.processor import Processor
from tests import vision

RED, WHITE = (255, 0, 0), (255, 255, 255)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def clear_palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([*RED, 0, 0, 0])
    return saved(image, "GIF", transparency=1, optimize=False)


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), WHITE),
        (saved(Image.new("RGBA", (8, 8), (255, 0, 0, 128))), (255, 127, 127)),
        (saved(Image.new("LA", (8, 8), (0, 0))), WHITE),
        (clear_palette(), WHITE),
        (saved(Image.new("RGB", (8, 8), RED).quantize()), RED),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), RED),
        (saved(Image.new("I;16", (8, 8), 16384)), (64, 64, 64)),
        (saved(Image.new("I;16B", (8, 8), 16384), "TIFF"), (64, 64, 64)),
        (saved(Image.new("1", (8, 8), 1), "BMP"), WHITE),
    ],
    ids=["clear", "half clear", "grey", "clear palette", "palette", "CMYK", "16 bits", "big-endian", "1 bit"],
)
def test_colours_are_as_a_person_sees_them(file, colour):
    assert decode(file).getpixel((3, 3)) == pytest.approx(colour, abs=1)
    assert Image.open(io.BytesIO(thumbnail(file, 4))).getpixel((3, 3)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_an_image_is_turned_upright(format, orientation, turns):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:16, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    file, upright = saved(Image.fromarray(pixels), format, exif=exif), np.rot90(pixels, turns)
    assert np.array_equal(np.asarray(decode(file)) > 127, upright > 127)
    assert checked_size(file) == upright.shape[1::-1]
    assert Image.open(io.BytesIO(thumbnail(file, 16))).size == (upright.shape[1] // 4, upright.shape[0] // 4)


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_the_model_takes_the_inputs_of_any_path_that_has_the_whole_image(family, tmp_path):
    processor, model = Processor(vision.save(tmp_path, family), {}), vision.reference(tmp_path)
    tokens, images = processor.example()
    end = len(tokens) - tokens[::-1].index(processor.image_token_id)

    def logits(tokens, images):
        with torch.no_grad():
            return model(**processor.model_inputs(tokens, images)).logits[0, end - 1]

    for path in (tokens[:end], [*tokens, 5, 6]):
        torch.testing.assert_close(logits(path, images), logits(tokens, images), atol=1e-4, rtol=0)
    other = vision.picture(1, checked_size(images[0]))
    assert (logits(tokens, [other]) - logits(tokens, images)).abs().max() > 0.01
    with pytest.raises(ValueError, match="the images need"):
        processor.model_inputs(tokens[: end - 1], images)
