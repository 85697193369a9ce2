"""docs/tutorial.md, followed from top to bottom. Its pull request goes to the fake GitHub."""

from support import pages


def test_the_tutorial(bare, hub, tmp_path):
    (folder := tmp_path / "tutorial").mkdir()
    printed, pull, statuses = "", None, []

    def files_on(branch):
        names = pages.run(f"git ls-tree -r --name-only {branch}", folder).split()
        return {name: pages.run(f"git show {branch}:{name}", folder) for name in names}

    for language, block in pages.code_blocks("docs/tutorial.md"):
        if language == "python":
            pages.save(block, folder)
        elif language == "sh":
            printed = pages.run(block, folder)
        elif language == "text":
            pages.assert_shows(block, printed)
        elif language == "markdown":
            if pull:
                bare.push(pull, files=files_on("HEAD"))
            else:
                bare.really_measure(hub.push(files_on("main")), "cpu")
                pull = bare.open(files=files_on("HEAD"))
            bare.really_measure(hub.run_of(pull), "cpu", pull=pull)
            pages.assert_shows(block, bare.comment(pull))
            statuses.append(bare.status(pull))
        else:
            bare.say(pull, "maintainer", block.strip().replace("DIGEST", bare.digest(pull)))
            statuses.append(bare.status(pull))

    assert statuses == ["failure", "failure", "success"]
    approved = [(entry["test"], bool(entry.get("approved_by"))) for entry in bare.entries(pull)]
    assert approved == [("test_bfloat16.py::test_linear_bfloat16", True), ("test_ops.py::test_linear", False)]
