"""The terminal shows the headline, failures, notes and one table. The report has the rest."""

from dataclasses import replace

import pytest

from fedunlearn.commands.cli.terminal import print_results
from fedunlearn.core.check_results import Status, evaluate_threshold
from fedunlearn.core.intervals import Interval
from fedunlearn.core.results import ModelResult, Results
from fedunlearn.reporting.result_files import render_report

PASSED = evaluate_threshold("utility", "Passed title", Interval(0, -1, 1), (None, 3), 5)
INCONCLUSIVE = evaluate_threshold("membership", "Gap title", Interval(5.8, -2.1, 13.7), (-2, 2), 5)
FAILED = evaluate_threshold("class", "Class title", Interval(90, 80, 95), (None, 1), 5, "Do this.")


@pytest.fixture
def print_models(capsys):
    """Return a function that prints results, and returns the lines that are not blank."""

    def capture_lines(*models, command="forget", notes=()):
        print_results(
            Results(command=command, headline="Headline.", models=list(models), notes=list(notes))
        )
        return [line.strip() for line in capsys.readouterr().out.splitlines() if line.strip()]

    return capture_lines


def test_result_without_failure_prints_only_headline_and_table(print_models):
    model = ModelResult(
        name="auto", checks=[PASSED, INCONCLUSIVE], audit=[PASSED], metrics={"backdoor": 1.25}
    )
    headline, *header, rule, row = print_models(model, command="run")
    assert headline == "Headline." and set(rule) == {"─"}
    assert " ".join(header).split() == ["Backdoor", "success", "Model", "Checks", "Audit", "(%)"]
    assert row.split() == ["auto", "?", "inconclusive", "+", "pass", "1.2"]


def test_failed_check_and_notes_precede_table(print_models):
    model = ModelResult(name="reset", checks=[PASSED, INCONCLUSIVE, FAILED])
    lines = print_models(model, notes=["Restore [red]the file."])
    assert lines[:4] == [
        "Headline.",
        "! FAIL Class title: 90.0% (confidence interval 80.0 to 95.0). Limit: at most 1.0%.",
        "Do this.",
        "Note: Restore [red]the file.",
    ]
    assert lines[-1].split() == ["reset", "!", "FAIL"] and len(lines) == 7


def test_downgraded_failure_is_printed_with_its_note(print_models):
    check = replace(FAILED, status=Status.INCONCLUSIVE, note="Only retraining can tell.")
    lines = print_models(ModelResult(name="reset", checks=[check]))
    assert lines[1].startswith("? inconclusive Class title") and lines[2] == check.note


def test_failed_check_names_its_model_if_there_are_several(print_models):
    models = [
        ModelResult(name="request 1", checks=[PASSED]),
        ModelResult(name="request 2", checks=[FAILED]),
    ]
    assert print_models(*models, command="audit")[1].startswith("! FAIL Class title (request 2):")


def test_comparison_prints_errors_and_failed_audits_of_methods_only(print_models):
    lines = print_models(
        ModelResult(name="original", checks=[FAILED], audit=[FAILED]),
        ModelResult(name="auto", checks=[FAILED], audit=[PASSED]),
        ModelResult(name="reset", audit=[FAILED]),
        ModelResult(name="ascent", error="It diverged."),
        command="compare",
    )
    audit_failure, error = (line for line in lines if line.startswith("! FAIL"))
    assert "reset" in audit_failure and FAILED.title in audit_failure
    assert "ascent" in error and "It diverged." in error


def test_report_has_all_checks_by_severity_and_the_glossary():
    models = [ModelResult(name="reset", checks=[PASSED, INCONCLUSIVE, FAILED])]
    html = render_report(Results(command="forget", headline="Headline.", models=models))
    assert html.index(FAILED.title) < html.index(INCONCLUSIVE.title) < html.index(PASSED.title)
    assert "5.8 points (confidence interval -2.1 to 13.7)" in html
    assert "between -2.0 and 2.0 points" in html and html.count("It is not a pass.") == 1
