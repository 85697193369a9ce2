"""Puts beside each finding the same check on the targets where it passes."""

from collections import defaultdict
from collections.abc import Sequence

from tolbot.judge.core.outcomes import JudgedTest
from tolbot.model.findings import Finding, Passing


def add_passing_targets(findings: Sequence[Finding], tests: Sequence[JudgedTest]) -> None:
    reported = {(finding.test, finding.check, finding.target) for finding in findings if finding.target}
    wanted = {test for test, check, _ in reported if check}
    passing: dict[object, list[Passing]] = defaultdict(list)
    for judged in tests:
        target, test = judged.key
        for one in judged.checks if test in wanted else ():
            if one.asserted and one.passes and (test, one.check.name, target) not in reported:
                passing[test, one.check.name].append(Passing(target, one.check.dtype, one.tolerance, one.check.stats))
    for finding in findings:
        if finding.target:
            finding.passes_on = passing.get((finding.test, finding.check), [])
