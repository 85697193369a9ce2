"""A pull request widens atol in a test. Real torch measures it, and diagnoses what the change covers."""

from support import attention_project as attention


def test_over_rounding_and_over_a_bug(bare, hub):
    files = {"model.py": attention.MODEL, "test_model.py": attention.bfloat16_test(0.001)}
    bare.really_measure(bare.install(settings=attention.SETTINGS, files=files), "cpu")

    rounding = bare.open(files={"test_model.py": attention.bfloat16_test(0.05)})
    bug = bare.open(files={"test_model.py": attention.bfloat16_test(0.2), "model.py": attention.BUGGY_MODEL})
    for pull in (rounding, bug):
        (results,) = bare.really_measure(hub.run_of(pull), "cpu", pull=pull)
        assert [test.outcome for test in results.tests] == ["passed"]
        assert results.run.commit == hub.run_of(pull).sha
        assert bare.status(pull) == "failure"

    assert "50× looser; the cause is bfloat16 rounding; " in bare.comment(rounding)
    assert " would do." in bare.comment(rounding)
    bare.approve(rounding)
    assert bare.status(rounding) == "success"

    assert "it covers a failure that is not rounding (logic)" in bare.comment(bug)
    assert "Nothing was approved" in bare.approve(bug)
    assert bare.status(bug) == "failure"
