import base64
import json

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
        ("a.json", b'{"data": [{"x": [1]}]}', VECTOR, r"data\[0\]: 1 values do not fill"),
        ("a.json", b'{"data": [{"x": {"b64": "*"}}]}', VECTOR, "Base64"),
        ("a.json", b"[]", VECTOR, "perf_analyzer's form"),
    ],
)
def test_bad_files_name_their_cause(tmp_path, name, content, config, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=f"{name}.*{message}"):
        wb.read_inputs(tmp_path / name, config)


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
