"""Cropping, photographed digits, and image files that are sent as they are."""

import hashlib

import numpy as np
import photos
import pytest
import zoo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from test_cli import run
from test_inputs import model

import workbench as wb

DIGIT = model(x=("FP32", [1, 28, 28]))
NOISE = np.random.default_rng(0).integers(0, 256, (90, 90, 3), np.uint8)


@pytest.fixture(scope="module")
def lenet():
    with wb.local(wb.examples.path("lenet.onnx")) as opened:
        yield opened


def answers(lenet, path, **options):
    return lenet.map(wb.read_inputs(path, lenet, **options))["logits"].argmax(axis=1)


@given(st.integers(5, 90), st.integers(5, 90), st.integers(14, 20))
def test_a_centre_crop_is_a_resize_of_the_short_side_and_then_a_crop(tmp_path_factory, width, height, short):
    picture = Image.fromarray(NOISE[:height, :width])
    picture.save(path := tmp_path_factory.getbasetemp() / "noise.bmp")
    size = [side * short // min(width, height) for side in (width, height)]
    left, top = (round((side - 14) / 2) for side in size)
    expected = np.asarray(picture.resize(size, Image.Resampling.BILINEAR))[top : top + 14, left : left + 14]
    got = wb.read_inputs(path, model(x=("UINT8", [14, 14, 3])), crop=14 / short)["x"][0]
    np.testing.assert_allclose(got.astype(int), expected, atol=1)


def test_a_centre_crop_for_an_input_that_is_not_square(tmp_path):
    Image.fromarray(NOISE[:8, :8]).save(tmp_path / "a.png")
    for dims, expected in ([6, 8, 3], NOISE[1:7, :8]), ([8, 2, 3], NOISE[:8, 3:5]):
        data = wb.read_inputs(tmp_path, model(x=("UINT8", dims)), crop=True)
        np.testing.assert_array_equal(data["x"][0], expected)
        assert "cropped to their centre" in data.note


def test_a_box_counts_the_pixels_of_the_upright_picture(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(NOISE[:40])).save(tmp_path / "a.png", exif=exif)
    data = wb.read_inputs(tmp_path, model(x=("UINT8", [-1, -1, 3])), crop=(50, 5, 90, 25))
    np.testing.assert_array_equal(data["x"][0], NOISE[5:25, 50:90])


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (DIGIT, {"crop": 256}, "224 / 256"),
        (DIGIT, {"crop": 0}, "crop= takes"),
        (DIGIT, {"crop": (5, 5, 2, 9)}, "left, top, right, bottom"),
        (DIGIT, {"crop": (0, 0, 0.5, 0.5)}, "whole pixels"),
        (DIGIT, {"crop": (0, 0, 41, 9)}, "a.png.*40 wide and 30 high"),
        (DIGIT, {"digit": True}, "a.png.*no writing"),
        (DIGIT, {"digit": True, "invert": True}, "Leave out invert"),
        (DIGIT, {"digit": True, "crop": True}, "Leave out crop"),
        (model(x=("FP32", [3, -1, -1])), {"crop": True}, "shapes="),
        (model(x=("BYTES", [1])), {"crop": True}, "as they are"),
        (model(x=("BYTES", [1])), {"digit": True}, "as they are"),
    ],
)
def test_what_cannot_be_cropped_or_redrawn_is_refused(tmp_path, config, options, message):
    Image.new("L", (40, 30), 200).save(tmp_path / "a.png")
    with pytest.raises(wb.InputError, match=message):
        wb.read_inputs(tmp_path, config, **options)


@pytest.mark.parametrize("scene", [{}, {"ruled": True}, {"table": True}])
def test_lenet_reads_photographed_digits(lenet, tmp_path, scene):
    rng = np.random.default_rng(12)
    images, labels = wb.examples.digits()
    rows = rng.choice(len(images), 20, replace=False)
    writings = [photos.traced(image) for image in images[rows]] + [photos.drawn(digit, rng) for digit in range(10)]
    for index, writing in enumerate(writings):
        photos.photograph(writing, rng, tmp_path / f"{index}.jpg", **scene)
    truth = [*labels[rows], *range(10)]
    assert (answers(lenet, tmp_path, invert=True) == truth).mean() < 0.4
    assert (answers(lenet, tmp_path, digit=True) == truth).mean() >= 0.85


def test_a_digit_is_redrawn_as_in_mnist_whatever_its_ink_and_depth(tmp_path):
    chalk = np.asarray(photos.drawn(3, np.random.default_rng(0))) // 2 + 40
    Image.fromarray(chalk).save(tmp_path / "chalk.png")
    Image.fromarray(255 - chalk).save(tmp_path / "pen.png")
    Image.fromarray((255 - chalk).astype(np.uint16) * 257).save(tmp_path / "scan.png")
    first, *others = wb.read_inputs(tmp_path, DIGIT, digit=True)["x"][:, 0]
    rows, columns = np.nonzero(first)
    assert (first.min(), first.max(), np.ptp(rows) + 1) == (0, 1, 20)
    for places in rows, columns:
        assert abs(np.average(places, weights=first[rows, columns]) - 14) <= 0.5
    for other in others:
        np.testing.assert_allclose(other, first, atol=0.1)


def test_one_of_several_digits_is_chosen_by_a_box(lenet, tmp_path):
    page = Image.new("L", (900, 400))
    for left, digit in (0, 2), (500, 7):
        page.paste(photos.drawn(digit, np.random.default_rng(1)), (left, 0))
    page.point(lambda value: 220 - value * 0.7).save(path := tmp_path / "two.png")
    assert "several marks" in wb.read_inputs(path, lenet, digit=True).note
    assert answers(lenet, path, digit=True, crop=(0, 0, 450, 400)) == [2]
    assert answers(lenet, path, digit=True, crop=(450, 0, 900, 400)) == [7]


def test_a_photograph_of_blank_paper_is_refused(tmp_path):
    rng = np.random.default_rng(5)
    for _ in range(8):
        photos.photograph(Image.new("L", (9, 9)), rng, tmp_path / "blank.jpg")
        with pytest.raises(wb.InputError, match="no writing"):
            wb.read_inputs(tmp_path, DIGIT, digit=True)


@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from([1, 128, 250]))
def test_any_picture_gives_a_digit_or_is_refused(tmp_path_factory, width, height, level):
    specks = np.uint8(NOISE[:height, :width, 0] >= level) * 255
    Image.fromarray(specks).save(path := tmp_path_factory.getbasetemp() / "specks.bmp")
    try:
        row = wb.read_inputs(path, DIGIT, digit=True)["x"]
    except wb.InputError:
        return
    assert (row.shape, row.min(), row.max()) == ((1, 1, 28, 28), 0, 1)


def test_image_options_on_the_command_line(lenet, tmp_path):
    page = Image.new("RGB", (400, 300), "tan")
    ImageDraw.Draw(page).line([(250, 60), (310, 58), (275, 160)], fill="navy", width=3)
    page.save(path := tmp_path / "seven.jpg")
    for flags, options in (
        (["--digit", "--crop=200,0,400,200"], {"digit": True, "crop": (200, 0, 400, 200)}),
        (["--crop=0.875", "--mean=0.5", "--std=2"], {"crop": 0.875, "mean": 0.5, "std": 2}),
    ):
        shown = run("infer", wb.examples.path("lenet.onnx"), path, *flags)["outputs"]["logits"]["data"]
        np.testing.assert_allclose(shown, lenet.infer(wb.read_inputs(path, lenet, **options))["logits"], atol=1e-4)
    with pytest.raises(wb.InputError, match="--digit is for image files"):
        run("infer", "lenet", "--values=[1]", "--digit")


def test_a_bytes_input_gets_each_file_unchanged(repo, tmp_path):
    code = "import hashlib\ndef infer(image): return [[hashlib.sha256(row[0]).hexdigest()] for row in image]"
    code += "\nTritonPythonModel = kit.model(infer, binary=['image'])"
    zoo.add_python(repo, "hash", code, {"image": ("BYTES", [1])}, {"hash": ("BYTES", [1])}, max_batch_size=2)
    (folder := tmp_path / "pictures").mkdir()
    paths = [folder / name for name in ("1.jpg", "2.PNG", "10.bmp")]
    for path in paths:
        Image.new("RGB", (4, 4)).save(path)  # the last ends in zero bytes
    hashes = [[hashlib.sha256(path.read_bytes()).hexdigest()] for path in paths]
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.grpc_url) as client:
        served = client["hash"]
        assert served.infer(wb.read_inputs(paths[2], served))["hash"].astype(str).tolist() == hashes[2:]
        assert run("infer", "hash", folder, "--url", server.http_url)["outputs"]["hash"]["data"] == hashes
        for call in (lambda: served.infer(paths[0]), lambda: served.infer(image=paths[0]), lambda: served.map(paths)):
            with pytest.raises(wb.InputError, match=r"wb\.read_inputs\(path, model\)"):
                call()
