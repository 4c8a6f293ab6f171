import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from qpipe.data.augment import jitter_hsv
from qpipe.data.settings import Augmentation
from qpipe.data.transforms import pad_or_crop, scale_to_fit
from qpipe.ir.preprocessing import Preprocessing
from qpipe.tasks.detection.examples import Objects, augment_tiles, scale_boxes
from qpipe.tasks.task import AnnotatedImage

BOX = np.array([[0.25, 0.2, 0.75, 0.6]], np.float32)


def photo(width, height, colour):
    image = Image.new("RGB", (width, height))
    image.paste(colour, tuple(round(side) for side in BOX[0] * (width, height, width, height)))
    return image


def extent(image, colour):
    rows, columns = np.nonzero((np.abs(np.asarray(image).astype(int) - colour) < 100).all(2))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@given(st.integers(0, 10**6), st.sampled_from([1, 4]))
def test_boxes_follow_their_pixels(seed, count):
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)]
    pictures = [
        AnnotatedImage(photo(96, 60, colours[label]), Objects(BOX, np.array([label]))) for label in range(count)
    ]
    result = augment_tiles(pictures, (64, 96), Augmentation(hsv=(0, 0, 0)), np.random.default_rng(seed))
    assert result.image.size == (96, 64)
    assert len(result.label.boxes) or count == 4
    for box, label in zip(result.label.boxes, result.label.classes, strict=True):
        np.testing.assert_allclose(box, extent(result.image, colours[label]), atol=1.5)


@given(st.integers(60, 300), st.integers(60, 300), st.sampled_from(["letterbox", "letterbox_top_left"]))
def test_letterbox_places_boxes(width, height, resize):
    preprocessing = Preprocessing(size=(64, 96), resize=resize)
    image, area = pad_or_crop(scale_to_fit(photo(width, height, (255, 0, 0)), preprocessing), preprocessing)
    np.testing.assert_allclose(scale_boxes(BOX, area)[0], extent(image, (255, 0, 0)), atol=1.5)


def test_hue_and_saturation_change_colours_but_not_greys():
    def jittered(colour):
        return jitter_hsv(Image.new("RGB", (1, 1), colour), (0.3, 0.5, 0), np.random.default_rng(0)).getpixel((0, 0))

    assert jittered((90, 90, 90)) == (90, 90, 90)
    assert jittered((150, 90, 90)) != (150, 90, 90)
