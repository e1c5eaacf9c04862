import codecs

import pytest

from ort_optim.config import read_json

TEXT = '{\n  "name": "café",\n  "groups": [{"lr": 1e-3}, {"lr": 2}],\n  "empty": {}\n}\n'
PARSED = {"name": "café", "groups": [{"lr": 0.001}, {"lr": 2}], "empty": {}}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_encoding_and_line_ends_do_not_change_the_result(tmp_path, encoding, mark, newline):
    path = tmp_path / "config.json"
    path.write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_json(path) == read_json(str(path)) == PARSED


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (codecs.BOM_UTF8 + b"\r\n", "empty"),
        (b"[1, 2]", "expected a JSON object"),
        (b'{"a": 1, "a": 1}', "'a' appears twice"),
        (b'{"a": [{}, {"b": {"c": 1, "c": 2}}]}', "'a[1].b.c' appears twice"),
        (b'{\r\n"a": 1\r\n"b": 2}', "line 3, column 1"),
        (b'{\r"a": 1\r"b": 2}', "line 3, column 1"),
        (b'{\n  /* a\n rate */ "a": 1 "b"}', "line 3, column 17"),
        (b'{"a": 1 /* open', "line 1, column 9"),
        (b'{"a": [,]}', "line 1, column 8"),
        (b'{"a": [1,,]}', "line 1, column 11"),
        pytest.param(b'{"a":' * 34 + b"1" + b"}" * 34, "limit is 32 levels", id="over"),
        (b'{"a": "cut', "line 1, column 7"),
        (TEXT.encode("cp1252"), "line 2 is not UTF-8"),
        (codecs.BOM_UTF8 + TEXT.encode("cp1252"), "line 2 is not UTF-8"),
        (codecs.BOM_UTF16_LE + TEXT.encode("utf-16-le")[:-1], "line 5 is not UTF-16"),
        pytest.param(b'{"a":' * 100_000 + b"1" + b"}" * 100_000, "too deeply", id="deep"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_name_and_the_place(tmp_path, data, cause):
    path = tmp_path / "config.json"
    path.write_bytes(data)
    with pytest.raises(ValueError) as error:
        read_json(path)
    (line,) = str(error.value).splitlines()
    assert line.startswith(f"{path}: ")
    assert cause in line.removeprefix(str(path))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.json"):
        read_json(tmp_path / "absent.json")


def test_comments_and_trailing_commas_are_read_and_text_is_left_alone(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(r"""// From a "DeepSpeed" run.
        {"a": [1, 2, /* "3", */ ], # it's two
         "b": {"c": "http://x/*y*/#z,]", "d": "\\", // a backslash
         },
        }""")
    assert read_json(path) == {"a": [1, 2], "b": {"c": "http://x/*y*/#z,]", "d": "\\"}}
