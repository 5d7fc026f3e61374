"""Files as people keep them give the pixels that a viewer shows."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

import hypfsl
from hypfsl.data import images
from hypfsl.data.images import Resize, UnreadableImage, class_folders, levels_of, list_images, read_image

BLOCKS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [255, 255, 255]]], np.uint8)
COLOUR = BLOCKS.repeat(32, 0).repeat(32, 1)
GREY = COLOUR[..., 0]


def assert_shows(file, expected, tolerance=0):
    """Compare the middle of each block, away from the ringing of lossy formats."""
    pixels = read_image(file, Resize(64)).astype(int)
    assert np.abs(pixels - np.atleast_3d(expected))[16::32, 16::32].max() <= tolerance


@pytest.mark.parametrize(
    "suffix", ["JPG", "jpeg", "jfif", "PNG", "webp", "tif", "TIFF", "bmp", "gif", "ppm", "jp2", "avif", "HEIC"]
)
def test_formats(tmp_path, suffix):
    if suffix == "HEIC":
        pytest.importorskip("pillow_heif").register_heif_opener()
    Image.fromarray(COLOUR).save(file := tmp_path / f"a.{suffix}")
    assert list_images(tmp_path) == [str(file)]
    assert_shows(file, COLOUR, 4)


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("a.png", GREY),
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.pgm", GREY.astype(np.uint16) * 257),
        ("a.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.tif", GREY.astype(np.int32) * 257),
        ("a.tif", GREY.astype(np.float32) / 255),
        ("a.tif", GREY.astype(np.float32)),
    ],
)
def test_bit_depths(tmp_path, name, array):
    Image.fromarray(array).save(tmp_path / name)
    assert_shows(tmp_path / name, GREY)


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.jpg"), ("CMYK", "a.tif"), ("YCbCr", "a.tif"), ("LAB", "a.tif")])
def test_colour_modes(tmp_path, mode, name):
    Image.fromarray(COLOUR).convert(mode).save(tmp_path / name)
    assert_shows(tmp_path / name, COLOUR, 16)  # eight bits of Lab are coarse


def test_transparency_shows_as_white(tmp_path):
    hole = (COLOUR == 255).all(-1, keepdims=True)
    hidden, alpha = COLOUR * ~hole, np.uint8(255) * ~hole
    Image.fromarray(np.dstack([hidden, alpha])).save(tmp_path / "rgba.png")
    Image.fromarray(np.dstack([hidden[..., 0], alpha])).save(tmp_path / "la.png")
    Image.fromarray(hidden).save(tmp_path / "keyed.png", transparency=(0, 0, 0))
    palette = Image.fromarray(hidden).quantize(4)
    palette.save(tmp_path / "palette.gif", transparency=palette.getpixel((63, 63)))
    for name in ("rgba.png", "keyed.png", "palette.gif"):
        assert_shows(tmp_path / name, COLOUR)
    assert_shows(tmp_path / "la.png", GREY)


# How a camera stores an upright picture under each value of the tag, from the EXIF standard.
STORED = {
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_orientation(tmp_path, suffix):
    for tag, store in STORED.items():
        exif = Image.Exif()
        exif[0x0112] = tag
        Image.fromarray(store(COLOUR.repeat(4, 0).repeat(6, 1))).save(file := tmp_path / f"a.{suffix}", exif=exif)
        assert_shows(file, COLOUR, 4)
        with Image.open(file) as opened:
            assert_shows(opened, COLOUR, 4)


def test_colour_profile_is_applied_and_a_broken_one_ignored(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    Image.fromarray(COLOUR[..., ::-1]).save(tmp_path / "swapped.png", icc_profile=swapped)
    Image.fromarray(COLOUR).save(tmp_path / "broken.png", icc_profile=b"nonsense")
    assert_shows(tmp_path / "swapped.png", COLOUR, 1)
    assert_shows(tmp_path / "broken.png", COLOUR)


def test_reduced_decoding_is_close_to_full_decoding(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (60, 80, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((2000, 1500)).save(tmp_path / "a.jpg", quality=90)
    resize = Resize(112, crop_pct=0.875)
    full = np.asarray(resize(Image.open(tmp_path / "a.jpg")), int)
    assert np.abs(read_image(tmp_path / "a.jpg", resize) - full).mean() < 2


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 100_000])
def test_oversized_image_is_refused_from_its_header(tmp_path, side):
    Image.new("L", (1, 1)).save(file := tmp_path / "a.png")
    data = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    file.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(UnreadableImage, match=r"a\.png: .*limit of 120 megapixels"):
        read_image(file, Resize(8))


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.jpg", b"", "empty, damaged or not an image"),
        ("a.jpg", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n", "not an image"),
        ("a.tif", b"II*\0\x08\0\0\0\0\0\0\0\0\0", "kind of TIFF that is not supported"),
        ("a.DNG", b"II*\0", "export it as JPEG"),
        ("a.heic", b"\0\0\0\x18ftypheic", r"pip install \"\.\[phone\]\""),
    ],
)
def test_unreadable_files_give_their_reason(tmp_path, monkeypatch, name, content, reason):
    without_phone_extra = [form for form in images._formats() if form != "HEIF"]
    monkeypatch.setattr(images, "_formats", lambda: without_phone_extra)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UnreadableImage, match=reason):
        read_image(tmp_path / name, Resize(8))


def test_links_are_followed_but_not_in_a_circle(tmp_path):
    for folder in ("photos", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "elsewhere/a.png").touch()
    (tmp_path / "photos/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos/loop").symlink_to(tmp_path / "photos")
    assert [Path(file) for file in list_images(tmp_path / "photos")] == [tmp_path / "photos/linked/a.png"]


def test_a_link_does_not_pull_other_classes_into_a_class(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.png").touch()
    (tmp_path / "a/up").symlink_to(tmp_path)
    (tmp_path / "b/itself").symlink_to("itself")
    (tmp_path / "all").symlink_to(tmp_path)
    assert class_folders(tmp_path)[0] == {name: [str(tmp_path / name / "0.png")] for name in "ab"}


def test_images_without_endings_count_and_other_files_are_counted(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("download", "b.png_large"):
        Image.fromarray(GREY).save(tmp_path / "a" / name, "PNG")
    (tmp_path / "a/clip.avi").write_bytes(b"RIFF")
    classes, notes = class_folders(tmp_path)
    assert len(classes["a"]) == 2 and notes == ["ignored 1 file(s) that are not images: clip.avi"]


@pytest.mark.parametrize("array", [GREY, GREY.astype(np.uint16) * 257, np.dstack([COLOUR, np.full_like(GREY, 255)])])
def test_an_uncompressed_oblong_tiff_is_turned(tmp_path, array):
    Image.fromarray(np.rot90(array.repeat(2, 1)).copy()).save(tmp_path / "a.tif", tiffinfo={274: 6})
    assert_shows(tmp_path / "a.tif", COLOUR if array.ndim == 3 else GREY)


@pytest.mark.parametrize(
    ("array", "tags"),
    [
        *((np.round(GREY * ((2**bits - 1) / 255)).astype(np.uint16), {}) for bits in (10, 12, 14)),
        ((GREY * (1.02 / 255)).astype(np.float32), {}),
        (65535 - GREY.astype(np.uint16) * 257, {262: 0}),
    ],
)
def test_deep_images_keep_their_contrast(tmp_path, array, tags):
    Image.fromarray(array).save(tmp_path / "a.tif", tiffinfo=tags)
    assert_shows(tmp_path / "a.tif", GREY)


def test_signed_pixels_span_black_to_white(tmp_path):
    Image.fromarray(GREY.astype(np.int32) * 8 - 1024).save(tmp_path / "a.tif")
    assert_shows(tmp_path / "a.tif", (GREY - 30.0) * 255 / 225, 1)


def test_a_set_of_deep_images_keeps_its_differences_of_brightness(tmp_path):
    values = {"train": 4095, "val": 803, "test": 161}  # alone, each would pass for a bright image of fewer bits
    for split, value in values.items():
        (tmp_path / split / split[:2]).mkdir(parents=True)
        Image.fromarray(np.full((8, 8), value, np.uint16)).save(tmp_path / split / split[:2] / "a.tif")
    data = hypfsl.load_dataset(tmp_path)
    assert [int(part.images.max()) for part in data.splits.values()] == [255, 50, 10]
    assert data.resize.levels == levels_of(list_images(tmp_path)) == {"I": [0, 4095]}


def test_white_on_nothing_is_visible_and_faulty_exif_is_ignored(tmp_path):
    Image.fromarray(np.dstack([np.full_like(COLOUR, 255), GREY])).save(tmp_path / "a.png")
    Image.fromarray(GREY).save(tmp_path / "a.jpg", exif=b"Exif\0\0not really", dpi=(72, 72))
    assert_shows(tmp_path / "a.png", GREY)
    assert_shows(tmp_path / "a.jpg", GREY, 2)


def test_a_cut_cache_is_decoded_again_and_a_whole_one_needs_no_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("HYPFSL_CACHE", str(tmp_path / "cache"))
    for name in "abc":
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.new("L", (4, 4), ord(name)).save(tmp_path / "data" / name / "0.png")
    before = hypfsl.load_dataset(tmp_path / "data").splits["test"].images.clone()
    next(tmp_path.rglob("pixels.u8")).write_bytes(b"cut")
    assert hypfsl.load_dataset(tmp_path / "data").splits["test"].images.equal(before)
    monkeypatch.setattr("hypfsl.data.sets.FileLock", None)
    assert hypfsl.load_dataset(tmp_path / "data").splits["test"].images.equal(before)


def test_a_large_profile_or_a_lost_end_marker_spoils_no_pixel(tmp_path):
    Image.fromarray(COLOUR).save(tmp_path / "a.png", icc_profile=bytes(1_500_000))
    assert_shows(tmp_path / "a.png", COLOUR)
    Image.fromarray(COLOUR).save(file := tmp_path / "a.jpg", quality=95)
    whole = file.read_bytes()
    file.write_bytes(whole[:-2])
    assert_shows(file, COLOUR, 4)
    file.write_bytes(whole[:-60])
    with pytest.raises(UnreadableImage, match="truncated"):
        read_image(file, Resize(64))
