"""Finding and decoding image files."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qpipe import QpipeError
from qpipe.data.files import find_images
from qpipe.data.images import open_image, read_upright_size
from tests.data.fixtures import open_dataset, write_images, write_text


@pytest.mark.parametrize(
    ("mode", "value", "suffix"),
    [
        ("L", 102, "jpg"),
        ("CMYK", (153, 153, 153, 0), "jpg"),
        ("P", (102, 102, 102), "png"),
        ("RGBA", (102, 102, 102, 255), "png"),
        ("RGB", (102, 102, 102), "avif"),
        ("I;16", 102 * 257, "png"),
        ("I;16", 102, "png"),
        ("I", 102 * 257, "tiff"),
        ("F", 0.4, "tiff"),
        ("F", 102.0, "tiff"),
    ],
)
def test_every_mode_gives_the_same_grey(mode, value, suffix):
    Image.new(mode, (8, 8), value).save(f"image.{suffix}")
    (path,) = find_images(Path())
    np.testing.assert_allclose(np.asarray(open_image(path)), np.full((8, 8, 3), 102), atol=2)


@pytest.mark.parametrize("value", [-1.0, 4.0, 3000.0, float("nan")])
def test_float_image_of_unknown_scale_is_refused(value):
    Image.new("F", (8, 8), value).save("image.tiff")
    with pytest.raises(QpipeError, match="scale is unknown"):
        open_image(Path("image.tiff"))


@pytest.mark.parametrize("name", ["image.jpg", "image.png"])
def test_exif_rotation(name):
    exif = Image.Exif()
    exif[0x0112] = 6
    write_images(name, exif=exif)
    assert read_upright_size(Path(name)) == open_image(Path(name)).size == (50, 100)


@pytest.mark.filterwarnings("error")
def test_jpeg_of_200_megapixels_is_decoded_reduced():
    Image.new("L", (16320, 12240), 102).save("phone.jpg")
    assert read_upright_size(Path("phone.jpg")) == (16320, 12240)
    assert open_image(Path("phone.jpg"), "L").size == (8160, 6120)
    assert open_image(Path("phone.jpg"), min_side=640).size == (2040, 1530)


def test_pixel_limit():
    Path("large.ppm").write_bytes(b"P5 10000 10000 255 ")
    with pytest.raises(QpipeError, match="10000 x 10000 pixels"):
        open_image(Path("large.ppm"))


def test_directory_links_are_followed_without_cycles():
    write_images("store/a.png", "data/cat/b.png")
    Path("data/cat/more").symlink_to(Path("store").absolute())
    Path("data/cat/loop").symlink_to("..")
    assert find_images(Path("data")) == [Path("data/cat/b.png"), Path("data/cat/more/a.png")]
    Path("data/dog").symlink_to("unmounted")
    with pytest.raises(QpipeError, match="dog' links to 'unmounted'"):
        find_images(Path("data"))


@pytest.mark.parametrize("data_format", ["imagefolder", "voc"])
def test_all_corrupt_images_are_named_at_once(data_format):
    annotation = "<a><object><name>x</name><bndbox>{}</bndbox></object></a>".format(
        "<xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax>"
    )
    for name in ("train/cat/a", "train/dog/b", "val/dog/c"):
        write_images(f"{name}.jpg", size=(200, 200))
        write_text(f"{name}.xml", annotation)
    open_dataset(data_format)
    Path("train/cat/a.jpg").write_bytes(Path("train/cat/a.jpg").read_bytes()[:2000])
    write_text("val/dog/c.jpg", "not an image")
    with pytest.raises(QpipeError, match=r"(?s)2 unreadable.*a\.jpg.*truncated.*c\.jpg"):
        open_dataset(data_format)
