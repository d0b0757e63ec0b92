from bench import soak


def test_short_soak_under_faults(tmp_path):
    report = soak.run(tmp_path, requests=240, clients=16, faults=6, seed=1, parts=2)

    assert soak.problems(report) == [], report
    assert report["recoveries"] >= 2 and report["outcomes"]["cancelled"] and report["answers checked"]
