import pytest

from tolbot.model.errors import InputError
from tolbot.model.settings import Settings, Target, find_root, load_settings, parse_settings


def test_without_settings_everything_has_its_default(tmp_path):
    assert load_settings(tmp_path) == Settings()
    assert parse_settings(b'[project]\nname = "x"\n[tool.ruff]\ntimeout = "x"') == Settings()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_as_editors_save_them(encoding):
    text = '[tool.tolbot]\r\nrequire-base = true\r\n[tool.tolbot.targets.a100]\r\ndevice = "cuda"\r\nshards = 2\r\n'
    expected = Settings(require_base=True, targets={"a100": Target(device="cuda", shards=2)})
    assert parse_settings(text.encode(encoding)) == expected


@pytest.mark.parametrize(
    ("lines", "place", "words"),
    [
        ("metric_loss = 0.1", ":5 ([tool.tolbot] metric_loss)", 'Did you mean "metric-loss"'),
        ('timeout = "10"', ":5 ([tool.tolbot] timeout)", "float"),
        ("timeout = 0", ":5 ([tool.tolbot] timeout)", "> 0"),
        ("timeout = nan", ":5 ([tool.tolbot] timeout)", "float"),
        ("metric-loss = 5", ":5 ([tool.tolbot] metric-loss)", "<= 1"),
        ('helpers = "pkg"', ":5 ([tool.tolbot] helpers)", "array"),
        ('[tool.tolbot.targets.a]\ndevice = "gpu"', ":6 ([tool.tolbot] targets.a.device)", "auto, cpu, cuda, npu"),
        ("[tool.tolbot.targets.a]\nshard = 2", ":6 ([tool.tolbot] targets.a.shard)", 'Did you mean "shards"'),
        (
            "[tool.tolbot.targets.a]\nshards = 2\n[tool.tolbot.targets.b]\nshards = 0",
            ":8 ([tool.tolbot] targets.b.shards)",
            ">= 1",
        ),
        (
            '[tool.tolbot.targets.a]\nruns-on = ["cuda"]\nshards = 2\n[tool.tolbot.targets.cuda]\nshards = 0',
            ":9 ([tool.tolbot] targets.cuda.shards)",
            ">= 1",
        ),
        ("[tool.tolbot.targets]\na = {}\nb = 3", ":7 ([tool.tolbot] targets.b)", "object"),
        ('[tool.tolbot.targets."a b"]', ":5 ([tool.tolbot] targets)", "regex"),
        ("timeout = 1\ntimeout = 2", ": is not valid TOML", "line 6"),
        ("<<<<<<< HEAD", ":5", "conflict"),
        ("x = " + "[" * 5000, ": is not valid TOML", ""),
        ("#" * (1 << 20), ": is larger", "1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_setting_is_named_with_its_line(lines, place, words):
    with pytest.raises(InputError) as caught:
        parse_settings(f'dependencies = ["tolbot"]\n[tool.pytest]\ntimeout = 5\n[tool.tolbot]\n{lines}\n'.encode())
    assert str(caught.value).startswith(f"pyproject.toml{place}")
    assert words in str(caught.value)


def test_the_root_is_the_nearest_project(tmp_path):
    (tmp_path / "tolerances.json").touch()
    (tmp_path / "inner/tests").mkdir(parents=True)
    assert find_root(tmp_path / "inner/tests") == tmp_path
    (tmp_path / "inner/pytest.ini").touch()
    assert find_root(tmp_path / "inner/tests") == tmp_path / "inner"
