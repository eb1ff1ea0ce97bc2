import base64
import json
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import workbench as wb


def model(batch=8, **inputs):
    return wb.Config.from_specs(inputs=inputs, outputs={"y": ("FP32", [1])}, max_batch_size=batch)


VECTOR, TEXT = model(x=("FP32", [4])), model(text=(str, [1]))
TWO = model(a=("INT64", [2]), b=("FP32", [-1, 2]))
ROWS = np.arange(8, dtype="f4").reshape(2, 4)


def test_arrays_in_every_form(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(ROWS.astype(">f8")))
    np.savez(tmp_path / "a.npz", x=ROWS, labels=[1, 2])
    ROWS.tofile(tmp_path / "A.BIN")
    (tmp_path / "a.txt").write_text("0 1 2 3\n\n4\t5 6.0 7e0 \n")
    for name in ("a.npy", "a.npz", "A.BIN", "a.txt"):
        np.testing.assert_array_equal(wb.read_inputs(tmp_path / name, VECTOR)["x"], ROWS)
    assert wb.read_inputs([tmp_path / "a.npy", tmp_path / "a.txt"], VECTOR)["x"].shape == (4, 4)
    pair = model(a=("FP32", [4]), b=("FP32", [4]))
    assert list(wb.read_inputs({"b": tmp_path / "a.npy", "a": tmp_path / "a.txt"}, pair)) == ["a", "b"]


def test_what_is_read_goes_to_infer_map_and_bench(tmp_path, http):
    (tmp_path / "one.json").write_text('{"data": [{"INT8": [1, 2]}]}')
    echo = http["echo"]  # it does not batch
    data = wb.read_inputs(tmp_path / "one.json", echo)
    assert (echo.infer(data)["int8"].tolist(), echo.map(data)["int8"].tolist()) == ([1, 2], [[1, 2]])
    assert wb.bench(echo, data, requests=2, warmup=0).errors == 0


LINES = st.lists(
    st.text(st.characters(codec="utf-8", exclude_characters="\r\n\ufeff")).filter(str.strip), min_size=1, max_size=4
)


@given(LINES, st.sampled_from(["\n", "\r\n", "\r", "\n \n"]), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_text_as_people_save_it(tmp_path_factory, lines, ending, encoding):
    (path := tmp_path_factory.getbasetemp() / "lines.TXT").write_bytes(ending.join(lines).encode(encoding))
    assert wb.read_inputs(path, TEXT)["text"].tolist() == [[line.encode()] for line in lines]


def test_perf_analyzer_json(tmp_path):
    packed = base64.b64encode(np.array([2**60 + 1, 4]).tobytes()).decode()
    entries = [{"a": [1, 2], "b": {"content": [1, 2, 3, 4], "shape": [2, 2]}}, {"b": [5, 6], "a": {"b64": packed}}]
    (tmp_path / "in.json").write_text(json.dumps({"data": entries}))
    data = wb.read_inputs(tmp_path / "in.json", TWO)
    assert data["a"].tolist() == [[1, 2], [2**60 + 1, 4]]
    assert [row.tolist() for row in data["b"]] == [[[1, 2], [3, 4]], [[5, 6]]]


@pytest.mark.parametrize(
    ("name", "content", "config", "message"),
    [
        ("a.txt", "é".encode("latin-1"), TEXT, "line 1: .*not UTF-8"),
        ("a.txt", "a".encode("utf-16"), TEXT, "not UTF-8"),
        ("a.txt", b"\n", TEXT, "no samples"),
        ("a.txt", b"1 2 3 4\n1,5 2 3 4", VECTOR, "line 2"),
        ("a.csv", b"1,2,3,4", VECTOR, "pandas"),
        ("a.bin", bytes(20), VECTOR, "20 bytes are not a whole number"),
        ("a.bin", bytes(16), TWO, "a file for each"),
        ("a.npy", b"\x80\x04K\x01.", VECTOR, "pickle"),
        ("a.npy", b"", VECTOR, "not a NumPy file"),
        ("a.png", b"no image", model(x=("FP32", [3, 8, 8])), "cannot be read as an image"),
        ("a.json", b'{"data": [{"xx": [1]}]}', VECTOR, "Did you mean 'x'"),
        ("a.json", b'{"data": [{"x": [1]}]}', VECTOR, r"data\[0\]: input 'x': 1 values do not fill"),
        ("a.json", b'{"data": [{"x": {"b64": "*"}}]}', VECTOR, "Base64"),
        ("a.json", b"[]", VECTOR, "perf_analyzer's form"),
    ],
)
def test_bad_files_name_their_cause(tmp_path, name, content, config, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=f"{name}.*{message}"):
        wb.read_inputs(tmp_path / name, config)


def test_a_file_of_several_saved_arrays_is_not_read_in_part(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, ROWS)
        np.save(file, ROWS)
    with pytest.raises(wb.FormatError, match="more bytes follow its array"):
        wb.read_inputs(tmp_path / "a.npy", VECTOR)


def test_pickles_and_false_sizes_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    np.savez(tmp_path / "a.npz", np.array([{}], object))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(wb.FormatError, match="never loaded"):
            wb.read_inputs(tmp_path / name, VECTOR)
    with (tmp_path / "huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**40, 4)})
    with pytest.raises(wb.FormatError, match="cut short"):
        wb.read_inputs(tmp_path / "huge.npy", VECTOR)


def test_images_are_sized_and_laid_out_for_the_model(tmp_path):
    for number in (10, 2, 1):
        Image.new("RGB", (30, 20), (255, 0, number)).save(tmp_path / f"{number}.PNG")
    (tmp_path / "Thumbs.db").touch()
    first = wb.read_inputs(tmp_path, model(x=("FP32", [3, 6, 8])))
    assert (first["x"].shape, first.names) == ((3, 3, 6, 8), ["1.PNG", "2.PNG", "10.PNG"])
    np.testing.assert_allclose(first["x"][2, :, 0, 0], [1, 0, 10 / 255])
    assert "values 0 to 1" in first.note
    last = wb.read_inputs(tmp_path / "2.PNG", model(x=("UINT8", [-1, -1, 3])))["x"]
    assert (last.shape, last[0, 0, 0].tolist()) == ((1, 20, 30, 3), [255, 0, 2])
    normal = wb.read_inputs(tmp_path / "2.PNG", model(0, x=("FP32", [1, 3, 6, 8])), mean=0.5, std=[0.5, 1, 1])["x"]
    assert normal[0, 0, :2, 0, 0].tolist() == [1, -0.5]
    assert wb.read_inputs(tmp_path / "2.PNG", TEXT)["text"].item() == (tmp_path / "2.PNG").read_bytes()


def test_images_as_cameras_and_editors_save_them(tmp_path):
    grey, path = model(x=("FP32", [1, -1, -1])), tmp_path / "a.png"
    Image.fromarray(np.full((2, 2), 2**15, np.uint16)).save(path)
    assert wb.read_inputs(path, grey)["x"].max() == pytest.approx(0.5, abs=0.01)
    exif = Image.Exif()
    exif[0x0112] = 6  # turned a quarter
    Image.new("L", (6, 2)).save(tmp_path / "a.jpg", exif=exif)
    assert wb.read_inputs(tmp_path / "a.jpg", grey)["x"].shape == (1, 1, 6, 2)
    Image.new("RGBA", (2, 2)).save(path)
    with pytest.raises(wb.InputError, match="background="):
        wb.read_inputs(path, grey)
    assert wb.read_inputs(path, grey, background="white")["x"].min() == 1


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


# Pairing the rows of several files

TEXTS = model(a=(str, [1]), b=(str, [1]))
GREY = model(x=("UINT8", [-1, -1]))


def test_blank_lines_never_shift_one_file_against_another(tmp_path):
    first, second = write(tmp_path, "a.txt", "q1\n\nq3\nq4\n"), write(tmp_path, "b.txt", "a1\na2\n\na4\n")
    for source in ([first, second], {"b": second, "a": first}):
        with pytest.raises(wb.InputError, match=r"line 2 is blank in \S*a.txt but not in \S*b.txt"):
            wb.read_inputs(source, TEXTS)
    data = wb.read_inputs([first, write(tmp_path, "b.txt", "a1\n \na3\na4\n\n\n")], TEXTS)
    assert list(zip(data["a"].flat, data["b"].flat, strict=True)) == [(b"q1", b"a1"), (b"q3", b"a3"), (b"q4", b"a4")]
    assert "skipped 1 blank line(s): line 2." in wb.read_inputs(first, TEXT).note
    assert wb.read_inputs(write(tmp_path, "c.txt", "x\ny\n"), TEXT).note == ""
    with pytest.raises(wb.InputError, match=r"a.txt has 3 row.*c.txt has 1"):
        wb.read_inputs([first, write(tmp_path, "c.txt", "x\n")], TEXTS)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=6))
def test_paired_lines_have_the_same_number_or_are_refused(tmp_path_factory, filled):
    paths = []
    for side in (0, 1):
        lines = [f"{number}\n" if pair[side] else "\n" for number, pair in enumerate(filled)]
        paths.append(write(tmp_path_factory.getbasetemp(), f"side{side}.txt", "".join(lines)))
    if all(left == right for left, right in filled) and (True, True) in filled:
        data = wb.read_inputs(paths, TEXTS)
        numbers = [[str(number).encode()] for number, pair in enumerate(filled) if pair[0]]
        assert data["a"].tolist() == data["b"].tolist() == numbers
    else:
        with pytest.raises(wb.InputError):
            wb.read_inputs(paths, TEXTS)


def test_folders_are_paired_by_file_name(tmp_path):
    for name in ("photos/1.png", "photos/2.png", "masks/1.bmp", "masks/2.bmp", "others/1.png", "others/3.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (2, 2), int(name[-5])).save(tmp_path / name)
    pair = model(a=("UINT8", [2, 2]), b=("UINT8", [2, 2]))
    data = wb.read_inputs([tmp_path / "photos", tmp_path / "masks"], pair)
    assert (data.names, data["b"][:, 0, 0].tolist()) == (["1.png", "2.png"], [1, 2])
    with pytest.raises(wb.InputError, match=r"row 1 would pair '2.png' of .* with '3.png'"):
        wb.read_inputs([tmp_path / "photos", tmp_path / "others"], pair)


def test_files_of_several_kinds_keep_names_in_step_with_rows(tmp_path):
    np.save(tmp_path / "two.npy", np.zeros((2, 2, 2), np.uint8))
    Image.new("L", (2, 2), 9).save(tmp_path / "nine.png")
    data = wb.read_inputs([tmp_path / "two.npy", tmp_path / "nine.png"], GREY)
    assert list(zip(data.names, data["x"][:, 0, 0], strict=True)) == [("two.npy", 0), ("two.npy", 0), ("nine.png", 9)]
    captioned = model(x=("UINT8", [2, 2]), text=(str, [1]))
    data = wb.read_inputs([tmp_path / "nine.png", write(tmp_path, "a.txt", "hi")], captioned, invert=True)
    assert (data["x"].max(), data["text"].item()) == (246, b"hi")


def test_files_that_hold_every_input_are_joined_and_never_crossed(tmp_path):
    pair = model(a=("INT64", [1]), b=("INT64", [1]))
    np.savez(tmp_path / "0.npz", a=[0], b=[10], labels=[5])
    np.savez(tmp_path / "1.npz", a=[1], b=[11])
    both = write(tmp_path, "2.json", {"data": [{"a": [2], "b": [12]}]})
    data = wb.read_inputs([tmp_path / "0.npz", tmp_path / "1.npz", both], pair)
    assert (data["a"].tolist(), data["b"].tolist()) == ([[0], [1], [2]], [[10], [11], [12]])
    assert "not read: 'labels'" in data.note
    data = wb.read_inputs({"a": both, "b": tmp_path / "1.npz"}, pair)
    assert (data["a"].tolist(), data["b"].tolist()) == ([[2]], [[11]])
    with pytest.raises(wb.InputError, match="both hold input 'b'"):
        wb.read_inputs([both, write(tmp_path, "b.txt", "7")], pair)
    records = {name: wb.mindspore.write_records(tmp_path / f"{name}.records", [[ord(name)]]) for name in "ab"}
    assert {name: rows.tolist() for name, rows in wb.read_inputs(records, pair).items()} == {"a": [[97]], "b": [[98]]}
    np.savez(tmp_path / "uneven.npz", a=[1, 2], b=[1])
    with pytest.raises(wb.InputError, match="different numbers of rows"):
        wb.read_inputs(tmp_path / "uneven.npz", pair)


# Numbers in text and JSON


def read_number(folder, kind, word, datatype):
    content = f"{word} {word}\n" if kind == "txt" else f'{{"data": [{{"x": [{word}, {word}]}}]}}'
    return wb.read_inputs(write(folder, f"number.{kind}", content), model(x=(datatype, [2])))["x"][0, 0].item()


@pytest.mark.parametrize("kind", ["txt", "json"])
@pytest.mark.parametrize(
    ("word", "datatype", "outcome"),
    [
        ("1e400", "FP64", "too large"),
        ("-1e400", "FP32", "too large"),
        ("1e39", "FP32", "too large"),
        ("1e999999999", "INT64", "too large"),
        ("16777217", "FP32", "exactly"),
        ("9007199254740993", "FP64", "exactly"),
        ("1e-400", "INT32", "exactly"),
        ("1e-99999999999999999999999", "INT32", "exactly"),
        ("1.00000000000000000001", "INT64", "exactly"),
        ("NaN", "INT32", "exactly"),
        ("1_000", "FP32", "plain numbers|not valid JSON"),
        ("1\u00a0000", "INT32", "plain numbers|not valid JSON"),
        ("9" * 5000, "INT64", "too large|not valid JSON"),
        ("9007199254740993.0", "INT64", 2**53 + 1),
        ("1.8446744073709551615e19", "UINT64", 2**64 - 1),
        ("16777217.0", "FP32", 2**24),
        ("1e-400", "FP32", 0),
        ("-Infinity", "FP16", -np.inf),
    ],
    ids=lambda value: str(value)[:24],
)
def test_written_numbers_follow_the_rules_for_values(tmp_path, kind, word, datatype, outcome):
    if isinstance(outcome, str):
        with pytest.raises(wb.WorkbenchError, match=outcome):
            read_number(tmp_path, kind, word, datatype)
    else:
        assert read_number(tmp_path, kind, word, datatype) == outcome


@given(
    st.sampled_from(["txt", "json"]),
    st.integers(-(2**64), 2**64),
    st.sampled_from(["", ".0", ".5", ".000000000000000000001", "e1", "e-1", "E+2"]),
)
def test_an_integer_input_gets_the_written_number_or_an_error(tmp_path_factory, kind, digits, ending):
    word = f"{digits}{ending}"
    exact = Fraction(word)
    if exact.denominator == 1 and -(2**63) <= exact < 2**63:
        assert read_number(tmp_path_factory.getbasetemp(), kind, word, "INT64") == exact
    else:
        with pytest.raises(wb.InputError):
            read_number(tmp_path_factory.getbasetemp(), kind, word, "INT64")


@given(st.sampled_from(["txt", "json"]), st.floats(allow_nan=False, allow_infinity=False))
def test_a_float_survives_being_written(tmp_path_factory, kind, value):
    assert read_number(tmp_path_factory.getbasetemp(), kind, repr(value), "FP64").hex() == value.hex()


# perf_analyzer's forms

OPEN = model(x=("INT32", [-1, -1]))


def test_sequence_streams_and_validation_data(tmp_path):
    streams = [[{"x": [1, 2]}, {"x": [3, 4]}], [{"x": [5, 6], "model": "m"}]]
    answers = [[{"y": [3]}, {"y": {"content": [7], "shape": [1]}}], [{"y": [11]}]]
    path = write(tmp_path, "in.json", {"data": streams, "validation_data": answers, "comment": "mine"})
    pairs = model(x=("INT32", [2]))
    data = wb.read_inputs(path, pairs)
    assert [data["x"][rows].tolist() for rows in data.sequences] == [[[1, 2], [3, 4]], [[5, 6]]]
    assert data.expected["y"].tolist() == [[3], [7], [11]]
    assert all(word in data.note for word in (".sequences", ".expected", "'comment'", "'model'"))
    twice = wb.read_inputs([path, path], pairs)
    assert twice.sequences == [range(2), range(2, 3), range(3, 5), range(5, 6)]
    assert twice.expected["y"].ravel().tolist() == [3, 7, 11] * 2
    with pytest.raises(wb.FormatError, match="one entry for each"):
        wb.read_inputs(write(tmp_path, "in.json", {"data": streams, "validation_data": answers[::-1]}), pairs)


def test_shapes_fill_the_open_axes_of_entries_that_have_none(tmp_path):
    values = [1, 2, 3, 4, 5, 6]
    path = write(tmp_path, "in.json", {"data": [{"x": values}, {"x": {"content": values, "shape": [3, 2]}}]})
    rows = wb.read_inputs(path, OPEN, shapes={"x": [2, 3]})["x"]
    assert [row.tolist() for row in rows] == [[[1, 2, 3], [4, 5, 6]], [[1, 2], [3, 4], [5, 6]]]
    np.int32(values * 2).tofile(tmp_path / "two.bin")
    assert wb.read_inputs(tmp_path / "two.bin", OPEN, shapes={"x": (2, 3)})["x"].shape == (2, 2, 3)
    for shapes, message in (
        (None, "shapes="),
        ([2, 3], "dict by input name"),
        ({"xx": [2, 3]}, "Did you mean 'x'"),
        ({"x": [1, 2, 3]}, "one row"),
        ({"x": "2,3"}, "whole numbers"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.read_inputs(path, OPEN, shapes=shapes)


def test_a_folder_of_raw_tensors(tmp_path):
    np.int32([1, 2, 3, 4]).tofile(tmp_path / "x")
    np.float32([0.5]).tofile(tmp_path / "y")
    write(tmp_path, "words", "one\n\nthree\n")
    write(tmp_path, "README", "")
    data = wb.read_inputs(tmp_path, model(x=("INT32", [-1, -1]), words=(str, [3])), shapes={"x": [2, 2]})
    assert (data["x"].tolist(), data["words"].tolist()) == ([[[1, 2], [3, 4]]], [[b"one", b"", b"three"]])
    assert data.expected["y"].tolist() == [[0.5]]
    assert "not read: 'README'" in data.note


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"data": [{"x": [1, 2, 3, 4, 5, 6], "x": [0, 0, 0, 0, 0, 0]}]}', "key 'x' 2 times"),
        ('{"data": [{"x": [[1, 2], [3, 4], [5, 6]]}]}', r"expected shape \[2, 3\], got \[3, 2\]"),
        ('{"data": [{"x": {"content": [1, 2, 3, 4, 5, 6], "b64": ""}}]}', "Keep one"),
        ('{"data": [[{"x": [1, 2, 3, 4, 5, 6]}], [{"x": [1]}]]}', r"data\[1\]\[0\]"),
    ],
)
def test_json_that_would_lose_or_move_values_is_refused(tmp_path, content, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.read_inputs(write(tmp_path, "in.json", content), model(x=("INT32", [2, 3])))


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 4) | st.floats() | st.sampled_from(["AAAAAA==", "é"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["x", "y", "content", "shape", "b64"]), inner)
    ),
    max_leaves=8,
)


@given(JSON_VALUES, JSON_VALUES, st.sampled_from(["INT32", "FP32", "BYTES"]))
def test_any_json_is_read_to_the_inputs_shape_or_refused_by_name(tmp_path_factory, value, validation, datatype):
    content = {"data": [{"x": value}], "validation_data": validation}
    path = write(tmp_path_factory.getbasetemp(), "any.json", content)
    try:
        outcome = wb.read_inputs(path, model(x=(datatype, [-1])))["x"].shape[:-1]
    except wb.WorkbenchError as error:
        outcome = "any.json" in str(error)
    assert outcome in ((1,), True)


# Images


def test_every_file_of_a_folder_is_read_or_named(tmp_path):
    images = ["1.jfif", "2.avif", "3.tga", "4.pbm", "5.jp2"]
    for name in images:
        Image.new("1" if name == "4.pbm" else "RGB", (8, 8), "white").save(tmp_path / name)
    for name in ("6.heic", ".7.png", *(f"{number}.xml" for number in range(30))):
        write(tmp_path, name, "")
    (tmp_path / "8.png").symlink_to("gone.png")
    data = wb.read_inputs(tmp_path, GREY)
    assert (data.names, data["x"].min() > 250) == (images, True)
    assert all(name in data.note for name in ("6.heic", ".7.png", "8.png", "0.xml", "25 more"))


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.webp", "a.png"])
def test_each_page_is_a_row(tmp_path, name):
    first, *others = (Image.new("RGB", (4, 4), (value,) * 3) for value in (10, 120, 250))
    first.save(tmp_path / name, save_all=True, append_images=others, lossless=True)
    data = wb.read_inputs(tmp_path, GREY)
    assert (data["x"][:, 0, 0].tolist(), data.names) == ([10, 120, 250], [name] * 3)
    assert "3 pages" in data.note


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("1", (2, 2), 1), "a.tif", [255, 255, 255]),
        (Image.new("RGB", (2, 2), (9, 99, 199)).quantize(), "a.png", [9, 99, 199]),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "a.tif", [0, 255, 255]),
        (Image.new("LA", (2, 2), (0, 51)), "a.png", [204, 204, 204]),
        (Image.new("I;16", (2, 2), 200), "a.png", [200 / 257] * 3),
        (Image.new("I;16B", (2, 2), 257 * 7), "a.tif", [7, 7, 7]),
        (Image.new("I;16", (2, 2), 257 * 7), "a.pgm", [7, 7, 7]),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_image_modes(tmp_path, image, name, colour):
    image.save(tmp_path / name)
    data = wb.read_inputs(tmp_path / name, model(x=("FP32", [5, 5, 3])), background="white")
    np.testing.assert_allclose(255 * data["x"][0, 0, 0], colour, atol=1e-3)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_images_with_no_fixed_range_are_refused(tmp_path, dtype):
    Image.fromarray(np.full((2, 2), 200, dtype)).save(tmp_path / "a.tif")
    with pytest.raises(wb.FormatError, match=r"a\.tif holds .* no fixed range"):
        wb.read_inputs(tmp_path, GREY)


def test_inverting_leaves_opacity_alone(tmp_path):
    Image.new("RGBA", (2, 2), (0, 55, 255, 255)).save(tmp_path / "a.png")
    data = wb.read_inputs(tmp_path, model(x=("UINT8", [2, 2, 4])), invert=True)
    assert data["x"][0, 0, 0].tolist() == [255, 200, 0, 255]


def test_options_that_cannot_apply_are_refused(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    for config, options, message in (
        (GREY, {"inverted": True}, "Did you mean 'invert'"),
        (GREY, {"shape": {}}, "Did you mean 'shapes'"),
        (GREY, {"background": "whit"}, "takes a colour"),
        (TEXT, {"invert": True}, "as they are"),
    ):
        with pytest.raises(wb.InputError, match=message):
            wb.read_inputs(tmp_path, config, **options)


def test_paths_expand_home_and_refuse_urls(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert wb.mindspore.write_records("~/a.records", [ROWS]) == tmp_path / "a.records"
    assert wb.mindspore.read_records("~/a.records")[0].tolist() == ROWS.tolist()
    assert wb.read_inputs("~/a.records", VECTOR)["x"].tolist() == ROWS.tolist()
    with pytest.raises(wb.FileError, match="s3:// URL"):
        wb.read_inputs("s3://bucket/a.npy", VECTOR)
