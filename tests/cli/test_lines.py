from tests.support.examples import APPLICANT


def test_a_file_s_skipped_lines_and_the_line_of_its_bad_row_are_told(run, tmp_path):
    (tmp_path / "rows.csv").write_text(f"Applicants\n{','.join(APPLICANT)}\n1,2,3,own\n,,,\n")
    outcome = run("explain", "credit", "rows.csv", "--output", "out.parquet", status=7)
    assert "Skipped lines: 1 (title)." in outcome.out
    assert "It is on line 4." in outcome.err
