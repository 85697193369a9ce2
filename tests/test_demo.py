"""The commands that the README gives, run as it gives them."""

import re
import shutil

from support import pages
from support.pages import shell
from support.project import REPOSITORY

README = (REPOSITORY / "README.md").read_text()


def test_the_demo_gives_each_example_its_cause(tmp_path):
    done = shell(f"examples/demo.sh '{tmp_path}'", REPOSITORY)
    assert done.returncode == 0, done.stderr
    # A test is named in its row, or in the heading above its row.
    comment = (tmp_path / "comment.md").read_text()
    rows = dict(re.findall(r"(?ms)^(?:\| |\*\*[^\n]*?\*\* · )`(test_\w+)(.*?</details> \|)$", comment))
    expected = {
        "test_layer_norm": "not rounding",
        "test_mean_loss": "unstable",
        "test_softmax": "NaN",
        "test_column_sums": "identical runs differ",
        "test_conv3d": "TF32 rounding",
        "test_split_k_matmul": "float16 rounding",
    }
    assert rows.keys() == expected.keys()
    for test, words in expected.items():
        assert words in rows[test]
        assert ("→" in rows[test]) == words.startswith(("TF32", "float16", "unstable"))
    for report in (done.stdout, comment, (tmp_path / "report.html").read_text()):
        order = ["centred = x - tl.sum(x)", "total = total + loss", "unavoidable rounding", "rounding explains it"]
        assert sorted(order, key=report.index) == order


def test_the_readmes_example_gives_the_finding_that_it_shows(tmp_path):
    (_, test), (_, command), (_, finding), *_ = pages.code_blocks("README.md")
    pages.save(test, tmp_path)
    pages.assert_shows(finding, pages.run(command, tmp_path))


def test_the_readmes_commands_take_a_rounding_failure_to_green(tmp_path):
    shutil.copytree(REPOSITORY / "examples", tmp_path, dirs_exist_ok=True)
    (tmp_path / "pytest.ini").write_text("[pytest]\npythonpath = .\naddopts = -k split_k\n")
    commands = [block for language, block in pages.code_blocks("README.md") if language == "sh"][-1].splitlines()
    assert [command.split()[:2] for command in commands] == [
        ["tolbot", "run"],
        ["tolbot", "apply"],
        ["pytest", "tests"],
        ["tolbot", "init"],
    ]
    assert [shell(command, tmp_path).returncode for command in commands] == [1, 0, 0, 0]
    assert (tmp_path / ".github" / "workflows" / "accuracy.yml").exists()


def test_every_link_in_the_docs_leads_somewhere():
    manual = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *(REPOSITORY / "docs").glob("*.md")]
    for page in manual:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles], (page, anchor)
    assert {f"docs/{page.name}" for page in manual[2:]} <= set(re.findall(r"docs/[\w-]+\.md", README))
