import codecs
import json
import stat

import pytest
from jsonschema import Draft202012Validator

from support.builders import entry, tolerances
from tolbot.model import tolerances_file
from tolbot.model.causes import Cause
from tolbot.model.entries import Entry
from tolbot.model.errors import InputError
from tolbot.model.schema import load_schema
from tolbot.model.tolerances_file import dump_tolerances, load_tolerances, parse_tolerances, update_tolerances

GOOD = '"test": "a", "reason": "r", "atol": 1, "rtol": 0'


def document(*entries, version="1"):
    """Entry n is on line n + 3."""
    return f'{{"tolbot": {version},\n"entries": [\n' + ",\n".join(f"{{{fields}}}" for fields in entries) + "\n]}\n"


def with_atol(value):
    return document(GOOD.replace('"atol": 1', f'"atol": {value}'))


MALFORMED = {
    "unknown key": (document(GOOD + ', "devise": "cpu"'), ":3 (entries[0].devise)", 'Did you mean "device"'),
    "unknown top key": ('{"tolbot": 1, "entries": [],\n"extra": 1}', ":2 (extra)", "unknown key"),
    "NaN": (with_atol("NaN"), ":3 (entries[0].atol)", "finite"),
    "infinity": (with_atol("-Infinity"), ":3 (entries[0].atol)", "finite"),
    "overflow": (with_atol("1e999"), ":3 (entries[0].atol)", "finite"),
    "huge integer": (with_atol("9" * 5000), ":3 (entries[0].atol)", "finite"),
    "negative": (with_atol("-0.1"), ":3 (entries[0].atol)", "at least 0"),
    "string": (with_atol('"0.1"'), ":3 (entries[0].atol)", "number"),
    "boolean": (with_atol("true"), ":3 (entries[0].atol)", "number"),
    "null": (with_atol("null"), ":3 (entries[0].atol)", "number"),
    "atol alone": (document('"test": "a", "reason": "r", "atol": 1'), ":3 (entries[0])", "rtol"),
    "no limit": (document('"test": "a", "reason": "r"'), ":3 (entries[0])", "exactly one"),
    "two limits": (document(GOOD + ', "multiplier": 2'), ":3 (entries[0])", "exactly one"),
    "no reason": (document('"test": "a", "atol": 1, "rtol": 0'), ":3 (entries[0])", "reason"),
    "blank reason": (document(GOOD.replace('"r"', '" "')), ":3 (entries[0].reason)", "Say why"),
    "mode": (document(GOOD + ', "mode": "TF32"'), ":3 (entries[0].mode)", '"tf32"'),
    "dtype": (document(GOOD + ', "dtype": "fp16"'), ":3 (entries[0].dtype)", "float16"),
    "device": (document(GOOD + ', "device": "gpu"'), ":3 (entries[0].device)", "cuda"),
    "chip": (document(GOOD + ', "chip": "A100"'), ":3 (entries[0].chip)", "lower case"),
    "cause": (document('"test": "a", "reason": "r", "waive": "flaky"'), ":3 (entries[0].waive)", "not allowed"),
    "replaces": (document(GOOD + ', "replaces": {}'), ":3 (entries[0].replaces)", "atol"),
    "evidence": (document(GOOD + ', "evidence": {"max_abs": "x"}'), ":3 (entries[0].evidence.max_abs)", "number"),
    "repeated key": (document(GOOD + ',\n"atol": 2'), ":4 (entries[0].atol)", "line 3"),
    "repeated escaped key": (document(GOOD + ',\n"\\u0061tol": 2'), ":4 (entries[0].atol)", "line 3"),
    "repeated scope": (document(GOOD, GOOD), ":4 (entries[1])", ":3 (entries[0])"),
    "tie": (
        document(GOOD + ', "device": "cpu"', GOOD.replace("1", "2") + ', "dtype": "float16"'),
        ":3 (entries[0])",
        ":4 (entries[1])",
    ),
    "conflict": (document(GOOD).replace("\n]", "\n<<<<<<< HEAD\n]"), ":4", "conflict"),
    "newer": (document('"future": 1', version="2"), ":1", "Upgrade"),
    "older": (document(version="0"), ":1 (tolbot)", "not allowed"),
    "trailing comma": (document(GOOD + ","), ":3:", "trailing commas"),
    "comment": ("// mine\n" + document(GOOD), ":1:1", "comments"),
    "cut short": (document(GOOD)[:-20], ":3:", "not valid JSON"),
    "empty": ("", ":1:1", "not valid JSON"),
    "another tool's": ('{"atol": 1}', ":1", "not a tolbot file"),
    "a list": ("[]", ":1", "not a tolbot file"),
    "entries an object": ('{"tolbot": 1,\n"entries": {}}', ":2 (entries)", "array"),
    "deep": (document(GOOD + ', "evidence": {"x": ' + "[" * 100_000), ":3", "nested deeper"),
    "surrogate": (document(GOOD.replace('"a"', '"\\ud800"')), ":3 (entries[0].test)", "surrogate"),
    "Latin-1": (document(GOOD.replace('"r"', '"größe"')).encode("latin-1"), ":3", "UTF-8"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_file_is_refused_by_place_and_never_overwritten(tmp_path, name):
    content, place, words = MALFORMED[name]
    data = content if isinstance(content, bytes) else content.encode()
    path = tmp_path / "tolerances.json"
    path.write_bytes(data)
    with pytest.raises(InputError) as caught:
        update_tolerances(path, lambda old: old.with_changes(put=[entry()]))
    assert str(caught.value).startswith(f"{path}{place}")
    assert words in str(caught.value)
    assert (caught.value.exit_code, path.read_bytes()) == (2, data)


def test_an_oversized_file_or_a_folder_is_refused(tmp_path):
    with (tmp_path / "big.json").open("wb") as file:
        file.truncate(tolerances_file.MAX_BYTES + 1)
    with pytest.raises(InputError, match="64 MiB"):
        load_tolerances(tmp_path / "big.json")
    with pytest.raises(InputError, match="cannot be read"):
        load_tolerances(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(encoding, newline):
    data = document(GOOD.replace('"r"', '"größe"')).replace("\n", newline).encode(encoding)
    assert list(parse_tolerances(data)) == [entry(1, test="a", reason="größe")]


def test_writing_is_sorted_one_field_a_line_and_reads_back():
    entries = [entry(test="b", evidence={"max_abs": 0.1, "note": [1]}), entry(1e-7, test="a"), entry(waive="drift")]
    data = dump_tolerances(tolerances(*entries))
    assert data == dump_tolerances(tolerances(*reversed(entries)))
    assert list(parse_tolerances(data)) == [entries[1], entries[0], entries[2]]
    assert max(line.count(b'": ') for line in data.splitlines()) == 1


def test_an_update_keeps_the_link_the_permissions_the_schema_key_and_the_line_ends(tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "tolerances.json"
    real.write_bytes(codecs.BOM_UTF8 + b'{"$schema": "s.json",\r\n"tolbot": 1, "entries": []}')
    real.chmod(0o640)
    link.symlink_to(real)
    update_tolerances(link, lambda old: old.with_changes(put=[entry()]))
    data = real.read_bytes()
    assert (link.is_symlink(), stat.S_IMODE(real.stat().st_mode)) == (True, 0o640)
    assert (json.loads(data)["$schema"], data.count(b"\n")) == ("s.json", data.count(b"\r\n"))
    assert list(load_tolerances(link)) == [entry()]


def test_no_change_means_no_write_and_an_invalid_change_is_not_written(tmp_path):
    path = tmp_path / "tolerances.json"
    path.write_text(document(GOOD))
    update_tolerances(path, lambda old: old.with_changes())
    with pytest.raises(InputError, match="not written"):
        update_tolerances(path, lambda old: old.with_changes(put=[entry(-1)]))
    assert path.read_text() == document(GOOD)


def test_the_published_schema_matches_the_model():
    schema = load_schema("tolerances")
    Draft202012Validator.check_schema(schema)
    fields = schema["properties"]["entries"]["items"]["properties"]
    assert list(fields) == list(Entry.__struct_fields__)
    assert set(fields["waive"]["enum"]) == set(Cause)
